"""When a new PyTorch changes a private interface, one of these says which."""

import ctypes
import inspect
import logging
import math
import subprocess
import sys
import textwrap

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from snugfit import private_torch
from snugfit.graph.symbolic_sizes import evaluate
from snugfit.tracing.shadow.stand_ins import StandIn

aten = torch.ops.aten


class Spy(private_torch.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(operator)
        return operator(*args, **(kwargs or {}))


class FunctionSpy(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **(kwargs or {}))


def test_modes_see_operations_until_they_are_turned_off():
    x = torch.ones(2)
    with Spy() as spy, FunctionSpy() as function_spy:
        torch.neg(x)
        with private_torch.without_dispatch_modes(), private_torch.without_function_modes():
            torch.exp(x)
    assert (spy.seen, function_spy.seen) == ([aten.neg.default], [torch.neg])


def test_operators_are_found_by_name_and_called_directly():
    operator = private_torch.operator_named("aten.add_.Tensor")
    assert isinstance(operator, private_torch.Operator)
    assert private_torch.direct_call(operator)(torch.ones(()), 2) == 3
    assert private_torch.parameters_of(operator) == [
        ("self", True),
        ("other", False),
        ("alpha", False),
    ]


def test_only_real_out_kernels_count():
    assert private_torch.out_variant(aten.mm.default) == (aten.mm.out, ("out",))
    assert private_torch.out_variant(aten.convolution.default) is None


@pytest.mark.skipif(private_torch.onednn_linear() is None, reason="this build has no oneDNN")
def test_onednn_multiplies():
    x, weight, bias = torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)
    torch.testing.assert_close(private_torch.onednn_linear()(x, weight, bias), x @ weight.T + bias)


def test_channels_last_is_told_from_other_layouts():
    images = torch.ones(2, 4, 5, 3)
    assert private_torch.memory_format_like(images.permute(0, 3, 1, 2)) is torch.channels_last
    assert private_torch.memory_format_like(images.permute(1, 0, 2, 3)) is torch.contiguous_format


def test_a_negated_view_shares_memory():
    x = torch.ones(2)
    view = private_torch.negated_view(x)
    x += 1
    assert view.resolve_neg().tolist() == [-2, -2]


def test_a_wrapper_tensor_has_the_layout_and_gives_plain_results():
    class Wrapper(torch.Tensor):
        __torch_function__ = private_torch.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
            return torch.zeros(3, 2)

    wrapper = private_torch.wrapper_tensor(
        Wrapper, torch.empty(2, 3, device="meta").T, torch.device("cpu")
    )
    assert (wrapper.shape, wrapper.stride(), wrapper.is_cpu) == ((3, 2), (1, 3), True)
    assert type(wrapper + 1) is torch.Tensor


def test_a_scalers_count_of_clean_updates_can_be_read_and_set():
    scaler, weight = (
        torch.amp.GradScaler("cpu", 8.0, growth_interval=5),
        torch.ones(1).requires_grad_(),
    )
    private_torch.set_scale(scaler, 4.0, 3)
    for expected in [(4.0, 4), (8.0, 0)]:
        scaler.scale(weight.sum()).backward()
        scaler.step(torch.optim.SGD([weight]))
        scaler.update()
        assert (scaler.get_scale(), private_torch.clean_updates_of(scaler)) == expected


def test_fake_tensors_have_no_values():
    with private_torch.fake_tensors():
        x = torch.ones(2**40)
        for read in (x[0].item, x.nonzero):
            with pytest.raises(private_torch.VALUE_DEPENDENT):
                read()
    assert private_torch.is_fake(x)
    assert not private_torch.is_fake(torch.ones(1))


def test_symbolic_sizes_give_formulas_and_guards():
    with private_torch.fake_tensors(symbolic=True) as mode:
        size, symbol = private_torch.symbolic_size(mode, "n", 7)
        assert size < 10
        assert private_torch.size_formula(size * 3, {symbol: "n"}) == ("mul", 3, "n")
        assert private_torch.size_guards(mode, {symbol: "n"})[::2] == [
            ("ge", "n", 2),
            ("lt", "n", 10),
        ]
        with private_torch.symbolic_kernels():
            assert isinstance(torch.empty(size, 2).tril().shape[0], torch.SymInt)


def test_a_size_that_is_rounded_up_through_a_float_is_a_formula_in_whole_numbers():
    with private_torch.fake_tensors(symbolic=True) as mode:
        size, symbol = private_torch.symbolic_size(mode, "n", 7)
        formula = private_torch.size_formula(math.ceil(size / 32), {symbol: "n"})
    assert [evaluate(formula, {"n": n}) for n in (2, 32, 33)] == [1, 1, 2]


def test_many_tensors_are_multiplied_in_place():
    tensors = [torch.ones(2), torch.full((3,), 2.0)]
    private_torch.multiply_each(tensors, torch.tensor(0.5))
    private_torch.multiply_each(tensors, 3.0)
    assert [tensor.tolist() for tensor in tensors] == [[1.5] * 2, [3.0] * 3]


def test_a_cuda_kernel_is_compiled_without_looking_for_a_toolkit(monkeypatch):
    assert [*inspect.signature(torch.cuda._compile_kernel).parameters][:2] == [
        "kernel_source",
        "kernel_name",
    ]
    assert "import include_paths" in inspect.getsource(torch.cuda._utils._nvrtc_compile)

    def compile_kernel(source, name):
        return source, name, torch.utils.cpp_extension.include_paths("cuda")

    monkeypatch.setattr(torch.cuda, "_compile_kernel", compile_kernel)
    assert private_torch.compiled_kernel(torch.cuda, "text", "name") == ("text", "name", [])


def test_arithmetic_on_sizes_is_worked_out_once_in_each_trace():
    for traced in (7, 12):
        with private_torch.fake_tensors(symbolic=True) as mode:
            size, _ = private_torch.symbolic_size(mode, "n", traced)
            assert (size * 3).node is (size * 3).node
            assert [int(size * 3), int(size * 4), int(size + 3)] == [
                traced * 3,
                traced * 4,
                traced + 3,
            ]


@pytest.mark.parametrize("decoupled", [False, True])
def test_the_fused_kernel_makes_the_optimizers_own_update(decoupled):
    weight, gradient = torch.randn(2, 50)
    theirs = weight.clone().requires_grad_()
    options = {"weight_decay": 0.3, "decoupled_weight_decay": decoupled, "amsgrad": decoupled}
    optimizer = torch.optim.Adam([theirs], torch.tensor(0.1), fused=True, **options)
    parts = [[part] for part in (weight, *torch.zeros(2 + decoupled, 50), gradient)]
    steps = [torch.zeros(())]
    for _ in range(2):
        theirs.grad = gradient.clone()
        optimizer.step()
        private_torch.count_step(steps)
        private_torch.fused_adam(parts, steps, optimizer.param_groups[0])
    assert torch.equal(weight, theirs)


def test_a_backward_node_has_the_number_that_it_was_made_with():
    x, running = torch.ones((), requires_grad=True), []
    y = x * 2
    made = private_torch.latest_node_number()
    y.grad_fn.register_prehook(lambda _: running.append(private_torch.running_node_number()))
    assert private_torch.gradients([y], [torch.tensor(3.0)], [x]) == (6,)
    assert (running, private_torch.running_node_number(), x.grad) == ([made], None, None)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_gradient_hooks_are_seen(register):
    x = torch.ones(1, requires_grad=True)
    assert not private_torch.has_gradient_hooks(x)
    getattr(x, register)(print)
    assert private_torch.has_gradient_hooks(x)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_gradient_hooks_can_outlast_a_swap(register):
    x, calls = torch.ones(1, requires_grad=True), []
    getattr(x, register)(calls.append)
    torch.utils.swap_tensors(x, torch.ones(2, requires_grad=True))
    private_torch.rearm_gradient_hooks(x)
    x.sum().backward()
    assert len(calls) == 1


def test_global_module_hooks_are_seen():
    assert not any(private_torch.global_module_hooks())
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert any(private_torch.global_module_hooks())


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_is_turned_off_and_on_again(reentrant):
    def calls():
        seen = []
        x = torch.ones((), requires_grad=True)
        checkpoint(lambda x: seen.append(x) or x.exp().exp(), x, use_reentrant=reentrant).backward()
        return len(seen)

    with private_torch.checkpointing_off():
        assert calls() == 1
    assert calls() == 2


def test_a_scheduler_is_no_custom_step_and_is_told_of_steps():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    private_torch.mark_stepped(optimizer)
    scheduler.step()
    assert not private_torch.has_custom_step(optimizer)


def test_step_hooks_are_seen_and_can_be_passed_by():
    weight, calls = torch.ones(1, requires_grad=True), []
    weight.grad = torch.ones(1)
    optimizer = torch.optim.SGD([weight], lr=1)
    optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    assert private_torch.has_custom_step(optimizer)
    private_torch.unhooked_step(optimizer)
    assert (weight.item(), calls) == (0, [])
    assert not private_torch.without_hooks(optimizer)["_optimizer_step_pre_hooks"]


def test_storages_swap_their_memory_under_every_view():
    first, second = torch.zeros(4), torch.ones(4)
    assert not private_torch.has_other_users(first)
    view = first[2:]
    assert private_torch.has_other_users(first)
    private_torch.swap_memory(first.untyped_storage(), second.untyped_storage())
    assert (view.tolist(), second.tolist()) == ([1, 1], [0] * 4)


def test_a_varying_size_does_not_import_the_exporter():
    code = """
        with private_torch.fake_tensors(symbolic=True) as mode:
            assert private_torch.symbolic_size(mode, "n", 5)[0] < 9
        assert "torch.export._trace" not in sys.modules
    """
    opening = "import sys\nfrom snugfit import private_torch\n"
    subprocess.run([sys.executable, "-c", opening + textwrap.dedent(code)], check=True)


def test_fake_tensors_can_be_kept_from_logging():
    logger = logging.getLogger(private_torch.FakeMode.__module__)
    with private_torch.without_fake_logs():
        assert not logger.isEnabledFor(logging.ERROR)
    assert logger.isEnabledFor(logging.ERROR)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_module_gives_its_original():
    module = torch.nn.Linear(2, 2)
    assert private_torch.unwrapped(torch.compile(torch.nn.DataParallel(module))) is module
    assert private_torch.unwrapped(module) is module


def test_a_module_lists_all_of_its_own_members():
    module, shared = torch.nn.Linear(2, 2, bias=False), torch.nn.ReLU()
    module.register_buffer("passing", None, persistent=False)
    module.first = module.second = shared
    parameters, buffers, passing = private_torch.own_tensors(module)
    assert (list(parameters), buffers, passing) == (
        ["weight", "bias"],
        {"passing": None},
        {"passing"},
    )
    assert private_torch.children(module) == {"first": shared, "second": shared}


def test_a_sparse_tensor_gives_its_parts_with_their_repeats():
    with torch.sparse.check_sparse_tensor_invariants():
        sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,))
    assert [part.tolist() for part in private_torch.sparse_parts(sparse)] == [[[1, 1]], [2, 3]]


def test_a_call_can_wait_for_the_end_of_a_backward_pass():
    weight, seen = torch.ones(2, requires_grad=True), []
    loss = (3 * weight).sum()
    loss.register_hook(lambda _: private_torch.after_backward(lambda: seen.extend(weight.grad)))
    loss.backward()
    assert seen == [3, 3]


def test_a_version_rises_with_a_change_in_place():
    tensor = torch.ones(2)
    before = private_torch.version_of(tensor)
    assert private_torch.version_of(tensor.add_(1)) > before


def test_an_optimizers_step_can_tell_the_scale_of_the_scaler_that_called_it():
    weight, seen = torch.ones(2, requires_grad=True), []
    optimizer, scaler = torch.optim.SGD([weight]), torch.amp.GradScaler("cpu", init_scale=8)
    optimizer.register_step_pre_hook(
        lambda *_: seen.append(private_torch.scale_of_calling_scaler())
    )
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    optimizer.step()
    assert seen == [8, None]


def test_dispatch_can_be_switched_off_for_a_while():
    seen = []

    class Listing(private_torch.DispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **(kwargs or {}))

    x = torch.ones(2)
    with Listing():
        with private_torch.without_dispatch():
            x.cos()
        x.sin()
    assert seen == [torch.ops.aten.sin.default]


def test_the_table_of_gradient_hooks_is_the_one_that_autograd_reads():
    weight = torch.ones(1, requires_grad=True)
    assert private_torch.gradient_hooks(weight) == {}
    weight.register_hook(torch.zeros_like)
    assert not private_torch.has_accumulation_hooks(weight)
    private_torch.gradient_hooks(weight).clear()
    weight.register_post_accumulate_grad_hook(lambda _: None)
    weight.sum().backward()
    assert weight.grad == 1
    assert private_torch.has_accumulation_hooks(weight)


def test_a_node_has_the_number_that_was_the_latest_when_it_was_made():
    node = torch.ones(1, requires_grad=True).sin().grad_fn
    assert private_torch.node_number(node) == private_torch.latest_node_number()


def test_calls_of_modules_can_be_diverted_and_still_be_made_with_their_hooks():
    module = torch.nn.Identity()
    module.register_forward_hook(lambda _module, _args, result: result + 1)
    with private_torch.calls_through(
        lambda m, args, _: 10 * private_torch.call_with_hooks(m, *args)
    ):
        assert module(1) == 20
    assert module(1) == 2


def test_a_fake_can_be_made_without_its_mode():
    with private_torch.fake_tensors(symbolic=True) as mode:
        size, _ = private_torch.symbolic_size(mode, "n", 6)
        base = torch.empty(size, 4)
        layout = private_torch.layout_of_fake(base.T[1:])
        view, fresh = (private_torch.new_fake(base, layout, is_view) for is_view in (True, False))
        assert private_torch.device_of_fake(view) == view.device == torch.device("cpu")
        assert view.untyped_storage() is base.untyped_storage() is not fresh.untyped_storage()
        assert (view.stride(), view.storage_offset()) == ((1, 4), 1)
        keys = [private_torch.size_key(n) for n in (view.shape[1], size, 2 * size)]
        assert keys[0] == keys[1] != keys[2]
        assert private_torch.layout_of_fake(torch.tensor(2.0)) is None
    assert private_torch.layout_of_fake(torch.ones(2)) is None


@pytest.mark.parametrize("draws", [0, 1, 623, 624, 1000])
def test_the_generators_words_can_be_taken_and_put_back(draws):
    torch.rand(draws)
    words, used = private_torch.twister_state()
    assert used == (draws - 1) % 624 + 1
    expected = torch.rand(700)
    private_torch.set_twister_state(words, used)
    assert torch.equal(torch.rand(700), expected)


def test_softmax_goes_backward_in_place():
    scores, gradient = torch.randn(3, 37, requires_grad=True), torch.randn(3, 37)
    softmax = scores.softmax(-1)
    softmax.backward(gradient)
    private_torch.softmax_backward_in_place(gradient, softmax.detach())
    assert torch.equal(gradient, scores.grad)


def test_a_layer_is_bare_until_it_has_a_hook():
    layer = torch.nn.Linear(2, 2)
    assert private_torch.is_bare_layer(layer)
    assert not private_torch.is_bare_layer(torch.nn.Sequential(layer))
    for register in (layer.register_forward_hook, layer.register_forward_pre_hook):
        with register(print):
            assert not private_torch.is_bare_layer(layer)


def test_a_blank_tensor_is_made_under_any_mode_without_its_constructor():
    with Spy() as spy, FunctionSpy() as function_spy:
        blank = private_torch.blank_tensor(StandIn)
    assert (type(blank), spy.seen, function_spy.seen) == (StandIn, [], [])
    assert private_torch.is_fake(blank)


def test_only_the_fake_of_a_constant_knows_its_value():
    with private_torch.fake_tensors():
        assert private_torch.knows_value(torch.tensor(2.0))
        assert not private_torch.knows_value(torch.empty(()))


def test_a_fakes_tolist_is_one_call_that_a_mode_sees():
    with private_torch.fake_tensors(), FunctionSpy() as spy, pytest.raises(RuntimeError):
        torch.empty(3).tolist()
    assert spy.seen == [torch.empty, torch.Tensor.tolist]


def test_a_custom_function_is_diverted_however_its_apply_was_found():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(_context, x):
            return 2 * x

    stored, one = Double.apply, torch.ones(())
    with private_torch.custom_functions_through(lambda f, args, apply: apply(f, *args) + 1):
        assert stored(one) == Double.apply(one) == 3
    assert stored(one) == 2


def test_a_mode_sees_where_vmap_wraps_a_tensor():
    rows, found = torch.ones(2, 3), []
    with private_torch.batching_seen(), FunctionSpy() as spy:
        torch.vmap(lambda row: found.append(private_torch.is_batched(row)) or row)(rows)
    assert (found, private_torch.is_batched(rows)) == ([True], False)
    assert sum(function.__name__ == "call" for function in spy.seen) == 2


def test_the_modes_are_listed_and_function_modes_can_be_turned_on_again():
    with Spy() as spy, FunctionSpy() as function_spy:
        assert private_torch.innermost_dispatch_mode() is spy
        assert private_torch.function_modes() == [function_spy]
        with private_torch.without_function_modes():
            torch.zeros(1)
            with private_torch.with_function_modes():
                torch.ones(1)
    assert function_spy.seen == [torch.ones]


def test_the_hooks_on_saved_tensors_are_set_aside_and_put_back():
    weight, packed = torch.ones(2, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(packed.append, lambda _: weight):
        with private_torch.without_saved_tensor_hooks():
            weight.sin()
        assert not packed
        weight.sin()
    assert len(packed) == 1


def test_a_tensor_that_is_loaded_without_its_numbers_says_where_they_are(tmp_path):
    torch.save([torch.ones(3), torch.tensor([*b"here"], dtype=torch.uint8)], tmp_path / "saved")
    start = private_torch.saved_offset_bytes(torch.load(tmp_path / "saved", "meta")[1])
    assert (tmp_path / "saved").read_bytes()[start:].startswith(b"here")


def test_mimallocs_delay_is_found_by_its_name_and_only_if_it_is_plausible():
    class Option(ctypes.Structure):
        _fields_ = (("value", ctypes.c_long), ("ids", ctypes.c_int * 2), ("name", ctypes.c_void_p))

    names = ctypes.create_string_buffer(b"verbose\0purge_delay")
    start = ctypes.addressof(names)
    table = (Option * 2)(Option(1, name=start), Option(10, name=start + 8))
    regions = [(start, len(names), False), (ctypes.addressof(table), ctypes.sizeof(table), True)]
    private_torch.mimalloc_purge_delay(regions).value = 0
    assert [option.value for option in table] == [1, 0]
    assert private_torch.mimalloc_purge_delay(regions[1:]) is None
    table[1].value = 2**30
    with pytest.raises(LookupError):
        private_torch.mimalloc_purge_delay(regions)
