"""Calls that keep memory in real libraries, and controls that do not. true_leaks.py runs them."""

import itertools

import pytest

NUMBERS = itertools.count()


def two_matrices():
    torch = pytest.importorskip("torch")
    return torch.rand(64, 64).round(), torch.rand(64, 64).round()


def test_sparse_product():
    left, right = two_matrices()
    left.to_sparse_csr() @ right.to_sparse_csr()


def test_sparse_product_control():
    left, right = two_matrices()
    left.to_sparse_csr() @ right


def test_scripted_function():
    torch = pytest.importorskip("torch")

    def double(x):
        return x.relu() * 2

    torch.jit.script(double)(torch.ones(4))


def new_module():
    torch = pytest.importorskip("torch")

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(4, 4)

        def forward(self, x):
            return self.linear(x)

    return torch, Layer()


def test_scripted_class():
    torch, module = new_module()
    torch.jit.script(module)


def test_traced_module():
    torch, module = new_module()
    torch.fx.symbolic_trace(torch.nn.Sequential(*[module] * 40))


def test_compiled_module():
    torch, module = new_module()
    torch.compiler.reset()
    torch.compile(module, backend="eager")(torch.ones(4))


def test_module_control():
    torch, module = new_module()
    module(torch.ones(4)).sum().backward()


def predicting_process():
    torch, gpytorch = pytest.importorskip("torch"), pytest.importorskip("gpytorch")
    x, y = torch.linspace(0, 1, 16), torch.rand(16)
    model = gpytorch.models.ExactGP(x, y, gpytorch.likelihoods.GaussianLikelihood())
    model.kernel = gpytorch.kernels.RBFKernel()
    model.forward = lambda x: gpytorch.distributions.MultivariateNormal(
        0 * x[:, 0], model.kernel(x)
    )
    model.eval()(torch.rand(4))
    return torch, gpytorch, model


def test_fantasy_model():
    torch, gpytorch, model = predicting_process()
    with gpytorch.settings.detach_test_caches(False):
        model.get_fantasy_model(torch.rand(3), torch.rand(3))(torch.rand(4))


def test_fantasy_model_control():
    predicting_process()


def test_new_colours():
    colors = pytest.importorskip("matplotlib.colors")
    for _ in range(20):
        colors.to_rgba(f"#{next(NUMBERS):06x}")


def test_open_figure():
    pytest.importorskip("matplotlib.pyplot").imshow([[1.0] * 64] * 64)


def test_figure_control():
    pytest.importorskip("matplotlib.figure").Figure().subplots().imshow([[1.0] * 64] * 64)


def test_pytree_class():
    tree_util = pytest.importorskip("jax.tree_util")
    tree_util.register_pytree_node(type("Node", (), {}), lambda _: ((), None), lambda *_: None)


def factorise(diagonal):
    linalg = pytest.importorskip("scipy.sparse.linalg")
    linalg.spilu(pytest.importorskip("scipy.sparse").diags([diagonal] * 50).tocsc())


def test_singular_matrix():
    with pytest.raises(RuntimeError, match="singular"):
        factorise(0.0)


def test_singular_matrix_control():
    factorise(1.0)


def test_declined_accumulate():
    numpy = pytest.importorskip("numpy")

    class Declines:
        def __array_ufunc__(self, *arguments, **keywords):
            return NotImplemented

    with pytest.raises(TypeError):
        numpy.add.accumulate(Declines())
