"""Users' kernels under torch.compile and torch.export, and as operators of their own."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import each, on, output_of, start_script
from support.user_kernels import accumulate, make_add, scale

pytestmark = on("cpu", "gpu")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def randn(place, *shape):
    return place.randn(*shape, dtype=torch.float32)


def test_both_styles_are_captured_whole_by_inductor(place):
    def model(x, total):
        y = scale(x + 1, 3.0, dtype=T.float32)
        before = accumulate(total, y, 2)
        return make_add(y.numel())(y.flatten(), before.flatten()).relu()

    x, total = randn(place, 5, 12), randn(place, 5, 12)
    y = 3 * (x + 1)
    expected = (y + total).flatten().relu(), total + 2 * y
    torch.testing.assert_close((torch.compile(model, fullgraph=True)(x, total), total), expected)


def test_a_dynamic_size_stays_dynamic_and_a_constant_is_guarded(place):
    counter = CompileCounterWithBackend("aot_eager")
    model = torch.compile(lambda x: scale(x) + 1, fullgraph=True, dynamic=True, backend=counter)
    for shape, is_new in [((5, 12), True), ((9, 12), False), ((9, 16), True), ((3, 12), False)]:
        x, graphs = randn(place, *shape), counter.frame_count
        assert torch.equal(model(x), 2 * x + 1)
        assert (counter.frame_count > graphs) == is_new


def test_an_element_type_is_a_guarded_constant(place):
    @tlt.jit
    def rounded(x, through):
        n = T.const("n")
        x: T.Tensor((n,))
        out = T.empty((n,))
        with T.Kernel(1):
            for i in T.Parallel(n):
                out[i] = through[0](x[i])
        return out

    model = torch.compile(lambda x, to: rounded(x, (to,)), fullgraph=True, backend="aot_eager")
    x = randn(place, 16)
    for dtype in (T.float16, T.bfloat16):
        assert torch.equal(model(x, dtype), x.to(dtype.as_torch()).float())


def test_a_symbolic_size_may_choose_a_nested_kernel_or_be_a_scalar(place):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def model(x):
        total = torch.zeros_like(x)
        accumulate(total, x, x.shape[0])
        return make_add(x.numel())(x.flatten(), total.flatten())

    for rows in (5, 2):
        x = randn(place, rows, 12)
        torch.testing.assert_close(model(x), (rows + 1) * x.flatten())


def test_a_graph_is_not_reused_for_another_kernel(place):
    run = torch.compile(lambda kernel, *x: kernel(*x), fullgraph=True, backend="aot_eager")
    x = randn(place, 5, 12)
    for dtype in (torch.float32, torch.float16):
        kernel = scale.compile(x, dtype=dtype)
        assert torch.equal(run(kernel, x.to(dtype), 0.5), x.to(dtype) / 2)


def test_export(place):
    class Model(torch.nn.Module):
        def forward(self, x):
            return scale(x, 3.0)

    shapes = [{0: torch.export.Dim("rows")}]
    exported = torch.export.export(Model(), (randn(place, 5, 12),), dynamic_shapes=shapes)
    x = randn(place, 7, 12)
    assert torch.equal(exported.module()(x), 3 * x)


class Noisy(torch.nn.Module):
    """Its program's text has what a string in C++ or in Python cannot."""

    @staticmethod
    @tlt.jit
    def kernel(x):
        x: T.Tensor((4,))
        out = T.empty((4,))
        with T.Kernel(1):
            for i in T.Parallel(4):
                out[i] = x[i] + i % 3
            if x[0] < 0:
                T.print('"""\'\\ */ %41 ??/ {} \u00e9')
        return out

    @staticmethod
    @tlt.jit
    def only_writes(x):
        x: T.Tensor((4,))
        with T.Kernel(1):
            x[3] = 7

    def forward(self, x):
        out = self.kernel(x)
        self.only_writes(out)
        return out


@each("strict", [False, True])
def test_an_exported_program_carries_its_kernel(place, strict, tmp_path):
    program = torch.export.export(Noisy(), (randn(place, 4),), strict=strict)
    torch.export.save(program, tmp_path / "plain.pt2")
    torch.export.save(program.run_decompositions(), tmp_path / "decomposed.pt2")
    script = f"""
        for name in ("plain", "decomposed"):
            model = torch.export.load(f"{tmp_path}/{{name}}.pt2").module()
            print(model(torch.ones(4, device="{place.device}")).tolist())
    """
    assert output_of(start_script(script)).splitlines() == ["[1.0, 2.0, 3.0, 7.0]"] * 2


def test_a_package_of_aot_inductor_carries_its_kernel(place, tmp_path):
    package = torch._inductor.aoti_compile_and_package(
        torch.export.export(Noisy(), (randn(place, 4),)), package_path=str(tmp_path / "model.pt2")
    )
    script = f"""
        import torch._inductor.codecache  # PyTorch 2.10 needs it to load a package.
        model = torch._inductor.aoti_load_package("{package}")
        print(model(torch.ones(4, device="{place.device}")).tolist())
    """
    assert output_of(start_script(script)).splitlines() == ["[1.0, 2.0, 3.0, 7.0]"]


def test_an_eager_function_as_an_operator_with_a_backward(place):
    def backward(ctx, gradient):
        return operator(gradient, ctx.scalars[0]), None, None

    operator = tlt.custom_op(f"tests::scale_{place.name}", scale, backward=backward)
    assert "(Tensor x, float gain=2., Tensor? bias=None)" in str(operator._opoverload._schema)
    x = randn(place, 5, 12).requires_grad_()
    torch.library.opcheck(operator, (x, 3.0))
    assert torch.equal(operator(x, bias=x[0]), 2 * x + x[0])
    torch.compile(lambda x: operator(x, 3.0).sum(), fullgraph=True, backend="aot_eager")(
        x
    ).backward()
    assert torch.equal(x.grad, torch.full_like(x, 3))


def test_a_kernel_and_a_plain_function_as_operators(place):
    def square_of_sum(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return make_add(len(a))(a, b) ** 2

    def backward(ctx, gradient):
        a, b, _ = ctx.saved_tensors
        return (2 * (a + b) * gradient,) * 2

    x, total = randn(place, 5, 12), randn(place, 5, 12)
    in_place = tlt.custom_op(f"tests::accumulate_{place.name}", accumulate.compile(total, x, 1))
    torch.library.opcheck(in_place, (total, x, 2))
    square = tlt.custom_op(f"tests::square_{place.name}", square_of_sum, backward=backward)
    a, b = randn(place, 100).requires_grad_(), randn(place, 100)
    square(a, b).sum().backward()
    torch.testing.assert_close(a.grad, 2 * (a + b))


def test_an_operator_must_declare_its_writes(place):
    x = randn(place, 5, 12)
    with pytest.raises(RuntimeError, match=r"writes to \['total'\].*mutates_args"):
        tlt.custom_op(f"tests::secretive_{place.name}", accumulate)(x.clone(), x, 1)
    honest = tlt.custom_op(f"tests::honest_{place.name}", accumulate, mutates_args=["total"])
    total = x.clone()
    assert torch.equal(honest(total, x, 1), x)
    assert torch.equal(total, 2 * x)

    def adds(total: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return accumulate(total, x, 1)

    with pytest.raises(RuntimeError, match=r"writes to \['total'\].*mutates_args"):
        tlt.custom_op(f"tests::secretly_adds_{place.name}", adds)(x.clone(), x)
    both = torch.stack([x, x])
    tlt.custom_op(f"tests::openly_adds_{place.name}", adds, mutates_args=["total"])(*both)
    assert torch.equal(both[0], 2 * x)
    with pytest.raises(TypeError, match="nested style"):
        tlt.custom_op("tests::nested", make_add)


@each("as_operator", [False, True])
def test_a_written_view_keeps_its_offset_under_dynamic_shapes(place, as_operator):
    function = accumulate
    if as_operator:
        function = tlt.custom_op("tests::adds_to_a_view", accumulate, mutates_args=["total"])
    both = randn(place, 2, 5, 12)
    expected = torch.stack([both[0], both[0] + both[1]])
    torch.compile(lambda x: function(x[1], x[0], 1), dynamic=True, fullgraph=True)(both)
    assert torch.equal(both, expected)
