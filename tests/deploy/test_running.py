"""A package gives the model's results, both in a Session and in the C library."""

import numpy as np
import pytest

import roundel
from roundel.ir import DType, Symbol
from roundel.runtime import host
from tests.deploy.library import OK
from tests.support.engines import assert_agree, interpret
from tests.support.models.control_flow import accumulator, counted, dense
from tests.support.models.llama import inputs_for, tiny_llama
from tests.support.models.networks import small_classifier
from tests.support.sketch import F32, Sketch


def images(rng, batch):
    return rng.integers(-128, 128, (batch, 9, 7, 3), np.int8)


@pytest.mark.parametrize("threads", [1, 2, 9])
def test_batches_that_grow_and_shrink(open_package, package, rng, threads):
    run, model = open_package(package, threads), small_classifier().model
    for batch in (1, 40, 3, 0):
        x = images(rng, batch)
        assert_agree(run(x), interpret(model, [x]))


def test_shapes_that_break_an_assumption_find_their_variant(open_package, compiled):
    s = Sketch(dtype=F32)
    a, b = (s.operand([Symbol(name, 5).dim, 3]) for name in "mn")
    model = s.model(s.add("SUB", a, b))
    run = open_package(compiled(model))
    for rows in ((4, 4), (1, 6), (7, 1), (1, 1)):
        inputs = [s.random(F32, (count, 3)) for count in rows]
        assert_agree(run(*inputs), interpret(model, inputs))
    with pytest.raises(roundel.InputError, match=r"cannot take inputs of shape \[2, 3\], \[3, 3\]"):
        run(s.random(F32, (2, 3)), s.random(F32, (3, 3)))


def test_a_broken_requirement_is_named(open_package, compiled):
    s = Sketch(dtype=F32)
    x = s.operand([Symbol("length", 8).dim])
    run = open_package(compiled(s.model(s.add("RESHAPE", x, np.int32([-1, 4])))))
    assert run(np.zeros(12, np.float32))[0].shape == (3, 4)
    with pytest.raises(roundel.InputError, match=r"shape \[7\]: .*RESHAPE.* needs .*length"):
        run(np.zeros(7, np.float32))


def test_a_shape_that_depends_on_data(open_package, compiled):
    s = Sketch()
    model = s.model(s.add("WHERE", s.operand([300], DType.BOOL), dtype=DType.INT64))
    run = open_package(compiled(model))
    for count in (0, 3, 300, 0):
        assert_agree(run(np.arange(300) < count), [np.arange(count).reshape(-1, 1)])


def test_a_loop(open_package, compiled):
    inputs = [np.array(0, np.int32), np.ones((1, 4), np.float32)]
    model = counted(3, inputs[1:], lambda s, x: [dense(s, x)])
    assert_agree(open_package(compiled(model))(*inputs), interpret(model, inputs))


def test_a_fault_has_its_numbers_and_keeps_braces_in_names(open_package, compiled):
    s = Sketch(dtype=F32)
    indices = s.input(DType.INT32, [2], name="{0}%s")
    run = open_package(compiled(s.model(s.add("GATHER", np.float32([5, 6, 7]), indices))))
    with pytest.raises(roundel.InputError, match=r"'\{0\}%s' holds index 9, but axis 0 .* has 3"):
        run(np.int32([0, 9]))
    assert run(np.int32([2, 0]))[0].tolist() == [7, 5]


def test_a_language_model_keeps_its_kv_cache(open_package, built_once):
    def fill(folder):
        checkpoint = tiny_llama(folder / "checkpoint", num_hidden_layers=1)
        roundel.convert(checkpoint.folder, folder / "llama.circle")
        roundel.compile(folder / "llama.circle", target="host", threads=1)

    folder = built_once("llama", fill)
    run = open_package(folder / "llama.circle.nnpkg")
    reference = roundel.Session(folder / "llama.circle", engine="reference")
    for tokens, position in (([3, 1, 4, 1, 5], 0), ([9], 5), ([2], 6)):
        inputs = inputs_for(tokens, position)
        assert_agree(run(*inputs), reference.run(*inputs))


def test_signatures_share_variables_in_a_session(compiled):
    session = roundel.Session(compiled(accumulator()))
    assert session.signatures == ("add", "peek")
    assert session.signature("add").run_named(x=np.float32([1, 2]))["new"].tolist() == [11, 22]
    assert session.signature("peek").run()[0].tolist() == [11, 22]
    session.reset()
    assert session.signature("peek").run()[0].tolist() == [10, 20]


def test_signatures_share_variables_in_c(api, compiled):
    api.open(compiled(accumulator()))
    assert api.ok("output_tensorindex", "new").numbers == [1]
    assert api.run(np.float32([1, 2]))[1].tolist() == [11, 22]
    api.ok("set_signature_run", "peek")
    assert api.run()[0].tolist() == [11, 22]
    api.ok("reset_variables")
    assert api.run()[0].tolist() == [10, 20]
    assert "choose from 'add', 'peek'" in api.failure("set_signature_run", "poke").text
    api.load(api.folder / "package")
    assert api.call("configure_signature", "peek").status == OK
    assert api.ok("input_size").numbers == [0]


def test_more_shapes_can_be_compiled_in(open_package, compiled):
    s = Sketch(dtype=F32)
    run = open_package(compiled(s.model(s.add("NEG", s.operand([1, 3]))), also_shapes=["[-1,3]"]))
    assert run(np.ones((5, 3), np.float32))[0].tolist() == [[-1] * 3] * 5


@pytest.fixture(scope="module")
def packages(built_once):
    def fill(folder):
        model = roundel.Model(small_classifier().model)
        for platform in ("x86_64-linux", "aarch64-linux"):
            roundel.compile(model, folder / platform, platform=platform, threads=1)

    return built_once("platforms", fill)


@pytest.mark.parametrize(
    ("cpu", "platform", "target"),
    [
        ("Haswell", "x86_64-linux", "avx2"),
        ("cortex-a53", "aarch64-linux", "neon"),
        ("neoverse-n1", "aarch64-linux", "neon-dot"),
        ("max", "aarch64-linux", "neon-i8mm"),
    ],
)
def test_each_cpu_picks_its_code_and_gives_the_same_bits(start, packages, cpu, platform, target):
    model, inputs = small_classifier()
    with start(cpu) as api:
        api.open(packages / platform)
        assert api.target == target
        assert_agree(api.run(*inputs), interpret(model, inputs))


def test_this_cpu_picks_what_a_session_does(api, packages):
    model, inputs = small_classifier()
    path = packages / host.platform_name()
    api.open(path)
    assert api.target == roundel.Session(path).target == host.choose_target(None).isa.name
    assert_agree(api.run(*inputs), interpret(model, inputs))


def test_a_package_for_another_platform_is_refused(api, packages):
    here = host.platform_name()
    (other,) = (path for path in packages.iterdir() if path.name != here)
    expected = f"is compiled for {other.name}, and this is {here}"
    api.ok("create_session")
    assert expected in api.failure("load_model_from_file", other).text
    with pytest.raises(roundel.UnsupportedError, match=expected):
        roundel.Session(other)


def test_threads_on_arm(start, compiled, rng):
    model, x = small_classifier().model, images(rng, 30)
    with start("cortex-a53") as api:
        api.open(compiled(model, platform="aarch64-linux", target="neon", threads=2), threads=2)
        assert_agree(api.run(x), interpret(model, [x]))
