"""Prints the instructions per element in the main loops of a planar group norm, for any target.

python tests/helpers/loop_lengths.py ARM     (or APPLE or AVX2)
"""

import re
import sys

import cases
import other_targets

CALLS = [
    *((None, dtype) for dtype in ("float32", "float16", "bfloat16")),
    *((activation, "float32") for activation in ("silu", "gelu")),
]
SWEEPS = "deviations", "normalize", "gradient_sums", "input_gradient"


def longest_loop(assembly):
    """The instructions of the longest block that jumps to its own start: the unrolled loop."""
    _, *parts = re.split(r"^(\S+):.*\n", assembly, flags=re.MULTILINE)
    lengths = [0]
    for label, block in zip(parts[::2], parts[1::2], strict=True):
        last_words = [line.split()[-1] for line in re.findall(r"^\t[a-z].*", block, re.MULTILINE)]
        if label in last_words:
            lengths.append(last_words.index(label) + 1)
    return max(lengths)


def main(name):
    other_targets.compile_for(getattr(other_targets, name))
    from normkit._cpu import compiler, target
    from normkit._cpu.simd import sweeps

    elements = sweeps._UNROLL * target.VECTOR_BITS // 32
    for activation, dtype in CALLS:
        case = cases.group_norm((2, 4, 999), 2, activation)
        for variant in other_targets.each_variant([(case, dtype)]):
            for unit in filter(None, compiler.units(variant)):
                label = unit.name.rpartition("-")[0]
                if label.endswith(SWEEPS):
                    length = longest_loop(target.machine().emit_assembly(compiler.optimized(unit)))
                    print(f"{dtype:<9}{activation or '':<5}{label:<34}{length / elements:5.2f}")


if __name__ == "__main__":
    main(sys.argv[1])
