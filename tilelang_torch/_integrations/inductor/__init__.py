"""The passes with which Inductor runs a model's attention and matrix products on our kernels.

backend.py      The entry points. It alone is imported with the package.
passes.py       Puts the two passes into Inductor's pipeline, and keys its caches.
attention.py    Before autograd, so that our backward is the one that is traced.
products.py     After autograd, where `linear` and its gradients have become `mm`.
policy.py       Which calls are worth lowering.
"""
