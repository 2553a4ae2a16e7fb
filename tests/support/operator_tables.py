"""The tables of docs/operators.md. `python -m tests.support.operator_tables` writes them."""

from pathlib import Path

from ortlite.graph.extensions import INTERNAL
from ortlite.kernels import registry
from ortlite.kernels.reference import REFERENCE_OPERATORS
from ortlite.lowering.device import operations
from ortlite.optimizer.expand import composites
from ortlite.optimizer.fuse import rearrangements, translation
from ortlite.optimizer.shape_arithmetic import SHAPE_READERS
from tests.support import backend_cases
from tests.support.operator_cases import operator_versions

PAGE = Path(__file__).resolve().parents[2] / "docs" / "operators.md"

# The loader and the runtime handle these themselves.
BUILT_IN = ("Constant", "If", "Loop", "Scan", "SequenceMap")
# Fusion passes take these; they have no registry.
FUSED = (
    *("MatMul", "Gemm", "Conv", "ConvTranspose", "BatchNormalization", "Resize", "Upsample"),
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"),
    *("InstanceNormalization", "Pad"),
)


def _families():
    plain = registry.operators("numpy") | {("", op_type) for op_type in BUILT_IN}
    views = ("Concat", "Gather", *rearrangements.RESHAPES, *rearrangements._SELECTIONS)
    views += rearrangements._COPIES
    return {
        "Sparse": registry.operators("sparse"),
        "Generated": {("", op_type) for op_type in (*translation.OPERATORS, *views, *FUSED)}
        | composites._SPELLINGS.keys()
        | {("com.microsoft", "GatherBlockQuantized")},
        "Device": {("", op_type) for op_type in (*operations.OPERATORS, *SHAPE_READERS)},
        "NumPy": plain,
        "Reference": {
            (domain, op_type)
            for domain, offered in REFERENCE_OPERATORS.items()
            for op_type in offered
        },
    }


def _table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _abridged(names):
    return f"`{names[0]}`" + (" and the like" if names[1:] else "")


def support():
    """From ortlite's registries alone, so it does not depend on the release of onnx."""
    families = _families()
    operators = sorted(x for x in families["NumPy"] | families["Reference"] if x[0] != INTERNAL)
    sections = []
    for domain in dict.fromkeys(domain for domain, _ in operators):
        rows = [
            [op_type, *("✓" * ((domain, op_type) in family) for family in families.values())]
            for owner, op_type in operators
            if owner == domain
        ]
        sections += [f"### {domain or 'ai.onnx'}", _table(["Operator", *families], rows)]
    return "\n\n".join(sections)


def conformance():
    cases, families = backend_cases.load_cases(), _families()
    passes = [case for case in cases if case.name not in backend_cases.FAILING]
    unaided = [case for case in passes if not backend_cases.uses_reference(case.model.graph)]
    counts = [
        [what, f"{len(which):,}", f"{len(which) / len(cases):.1%}"]
        for what, which in (
            ("All", cases),
            ("Pass", passes),
            ("Pass with no reference kernel", unaided),
        )
    ]
    failures = [
        [_abridged(names), str(len(names)), reason]
        for reason, names in backend_cases.KNOWN_FAILURES.items()
    ]
    absent = sorted(operator_versions().keys() - families["NumPy"] - families["Reference"])
    names = ", ".join(f"`{domain or 'ai.onnx'}.{op_type}`" for domain, op_type in absent)
    return "\n\n".join(
        [
            _table([f"Node cases of onnx {backend_cases.ONNX_RELEASE}", "Count", "Share"], counts),
            _table(["Failing cases", "Count", "Reason"], failures),
            f"Operators of that release with no kernel: {names}.",
        ]
    )


if __name__ == "__main__":
    text = PAGE.read_text("utf-8")
    for part in (support, conformance) if backend_cases.has_documented_onnx() else (support,):
        start, end = f"<!-- {part.__name__} -->", f"<!-- /{part.__name__} -->"
        text = f"{text.partition(start)[0]}{start}\n\n{part()}\n\n{end}{text.partition(end)[2]}"
    PAGE.write_text(text, "utf-8")
