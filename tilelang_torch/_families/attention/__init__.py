"""Attention: dense, packed and cached."""
