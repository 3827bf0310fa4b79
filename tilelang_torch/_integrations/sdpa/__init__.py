"""The drop-in for `scaled_dot_product_attention`, and the switch that routes calls to it."""
