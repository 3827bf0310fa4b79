"""What the tests of the torch.compile backend share."""

import contextlib
import io

import torch

import tilelang_torch as tlt
from tilelang_torch._base import accuracy


def passes_only(function, *, force=True, dynamic=None, **options):
    """Compiles with all of Inductor's graph passes and ours, but interprets what they leave.

    Generating and building Inductor's own kernels would take seconds for each graph.
    """
    from torch._inductor import compile_fx, config
    from torch._inductor.virtualized import V

    def interpret(graph, inputs, *, is_inference=False, **_):
        compile_fx.view_to_reshape(graph)
        with V.set_fake_mode(torch._guards.detect_fake_mode(inputs)):
            compile_fx._recursive_post_grad_passes(graph, is_inference=is_inference)
        graph.graph.lint()
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    def backend(graph, inputs):
        with config.patch(options):
            patches = {**options, **tlt.inductor_options(force=force, report=True)}
        patches["shape_padding"] = False  # On a GPU, a timing decides which products it pads.
        return compile_fx.compile_fx(graph, inputs, interpret, patches)

    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)


class Report(io.StringIO):
    def lines(self, start=""):
        """Those that start so, without the place."""
        ours = [line for line in self.getvalue().splitlines() if line.startswith("tilelang: ")]
        return [text for line in ours if (text := line.split(": ", 2)[2]).startswith(start)]

    def epilogues(self):
        """What each lowered product took over, as in "bias relu"."""
        return [" ".join(line.split(" + ")[1:]) for line in self.lines("lowered gemm")]


def reported():
    return contextlib.redirect_stderr(Report())


def evaluated(function, inputs, trains):
    """The results, and if it trains the gradients of the float inputs, for fixed `grad_out`s."""
    inputs = [x.detach().requires_grad_(trains and x.is_floating_point()) for x in inputs]
    results = function(*inputs)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    if not trains:
        return results, []
    grad_outs = [(torch.arange(x.numel()) % 7 / 4 - 0.75).view(x.shape).to(x) for x in results]
    leaves = [x for x in inputs if x.requires_grad]
    return results, torch.autograd.grad(results, leaves, grad_outs, materialize_grads=True)


def check_against_eager(compiled, function, inputs, trains=False):
    """By the accuracy rule, with eager PyTorch for the plain formula."""
    ours, plain = evaluated(compiled, inputs, trains), evaluated(function, inputs, trains)
    exact = evaluated(function, map(accuracy.in_float64, inputs), trains)
    for results in zip(ours[0], plain[0], exact[0], strict=True):
        assert results[0].stride() == results[1].stride()
        accuracy.check_result(*results)
    if trains:
        accuracy.check_gradients(ours[1], plain[1], exact[1])
