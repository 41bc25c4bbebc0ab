"""The excerpts in the architecture page are what the commands print."""

import re
from pathlib import Path

import roundel

PAGE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def lines_of(text):
    """The numbers of registers and values change with any change to a kernel."""
    return {re.sub(r"%[\w.]+", "%", line.strip()) for line in text.splitlines()}


def test_the_excerpts_are_real(cli, tmp_path):
    recipe = tmp_path / "conv.recipe"
    recipe.write_text(*blocks("protobuf"))
    excerpts = [*blocks("text"), *blocks("llvm"), *blocks("asm")]
    for stage, excerpt in zip(("graph", "groups", "memory", "llvm", "asm"), excerpts, strict=True):
        status, output, _ = cli(f"inspect {recipe.name} --target avx512-vnni --dump {stage}")
        assert status == 0
        assert lines_of(excerpt) <= lines_of(output)
    roundel.export(roundel.load(recipe), tmp_path / "out", name="conv")
    assert lines_of("".join(blocks("c"))) <= lines_of((tmp_path / "out" / "conv.c").read_text())


def test_the_paths_exist():
    source = Path(roundel.__file__).parent
    paths = re.findall(r"`([a-z_]+/(?:[a-z_0-9/]+(?:\.py)?)?)`", PAGE)
    assert len(paths) > 20
    assert [path for path in paths if not (source / path).exists()] == ["src/roundel/"]
