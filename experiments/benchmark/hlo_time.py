"""Where an H100 would spend its time in a compiled program, from `compiled.as_text()`.

A product takes the longer of its arithmetic and its bytes, and anything else the time of its bytes. Each launch adds a
fixed cost. The kernels of attention and the experts are counted, not timed.
"""

import collections
import math
import re

FLOPS, BANDWIDTH, LAUNCH = 700e12, 2.9e12, 1.5e-6
BYTES = {"pred": 1, "s8": 1, "u8": 1, "f8e4m3fn": 1, "bf16": 2, "f16": 2, "u16": 2, "s64": 8, "u64": 8}
FREE = {"parameter", "get-tuple-element", "tuple", "bitcast", "constant", "opt-barrier", "partition-id"}
SLICES, UPDATES = {"slice", "dynamic-slice", "gather"}, {"dynamic-update-slice": 1, "scatter": 2}
Instruction = collections.namedtuple("Instruction", "name shape operation operands text")


def read(text):
    computations, current = {}, {}
    for line in text.splitlines():
        if start := re.match(r"(ENTRY )?%?([\w.\-]+) .*\{$", line):
            current = computations.setdefault("ENTRY" if start[1] else start[2], {})
        elif found := re.match(r"\s*(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\(([^)]*)\)", line):
            current[found[1]] = Instruction(*found.groups()[:3], re.findall(r"%([\w.\-]+)", found[4]), line)
    return computations


def first_array(shape):
    kind, sizes = re.search(r"(\w+)\[([\d,]*)\]", shape).groups()
    return kind, [int(size) for size in sizes.split(",") if size]


def size_of(shape):
    kind, sizes = first_array(shape)
    return BYTES.get(kind, 4) * math.prod(sizes)


def moved_bytes(fused):
    """What a fusion reads and writes. A slice or gather reads only its result, and an update writes only its part."""

    def source(name):
        return source(fused[name].operands[0]) if fused[name].operation == "bitcast" else name

    def written(each):
        each = fused[source(each.name)]
        if each.operation == "tuple":
            return sum(written(fused[name]) for name in each.operands)
        return size_of(fused[each.operands[UPDATES[each.operation]]].shape if each.operation in UPDATES else each.shape)

    read = collections.Counter()
    for each in fused.values():
        for place, name in enumerate(map(source, each.operands)):
            if (
                fused[name].operation == "parameter"
                and each.operation != "bitcast"
                and (place or each.operation not in UPDATES)
            ):
                read[name] += size_of(each.shape if each.operation in SLICES and not place else fused[name].shape)
    return written(list(fused.values())[-1]) + sum(min(size, size_of(fused[name].shape)) for name, size in read.items())


def is_product(each):
    return each.operation == "dot" or ("__cublas" in each.text and "lhs_contracting" in each.text)


def product_seconds(product, scope):
    operands = [scope[name].shape for name in product.operands]
    axes = re.search(r'lhs_contracting_dim\w*"?[=:][\[{]([^\]}]*)', product.text)[1]
    kind, sizes = first_array(operands[0])
    flops = (
        2 * math.prod(first_array(product.shape)[1]) * math.prod(sizes[int(axis)] for axis in re.findall(r"\d+", axes))
    )
    rate = FLOPS if kind != "f32" else 50e12 if re.search("highest", product.text, re.I) else FLOPS / 2
    return max(flops / rate, sum(map(size_of, [product.shape, *operands])) / BANDWIDTH)


def kernels(computations, name, turns, times=1):
    """Each launch's kind, instruction, seconds, and how often it runs."""
    scope = computations[name]
    for each in scope.values():
        called = re.search(r"(?:body|calls|to_apply)=%?([\w.\-]+)", each.text)
        if each.operation in FREE or each.operation.endswith("-done"):
            continue
        if each.operation == "while":
            trips = re.search(r'known_trip_count":\{"n":"(\d+)', each.text)
            yield from kernels(computations, called[1], turns, times * (int(trips[1]) if trips else turns))
        elif each.operation in ("call", "async-start"):
            yield from kernels(computations, called[1], turns, times)
        elif is_product(each):
            yield "products", each, product_seconds(each, scope), times
        elif each.operation == "fusion" and (dots := [x for x in computations[called[1]].values() if is_product(x)]):
            yield "products", each, sum(product_seconds(dot, computations[called[1]]) for dot in dots), times
        elif each.operation == "custom-call":
            yield "kernels (not timed)", each, 0, times
        elif each.operation in ("fusion", "fusion-start"):
            yield "the rest", each, moved_bytes(computations[called[1]]) / BANDWIDTH, times
        else:
            yield "the rest", each, 2 * size_of(each.shape) / BANDWIDTH, times


def estimate(text: str, turns: int = 1) -> dict[str, float]:
    """Milliseconds by kind, and the launches. An open-ended loop is taken to run `turns` times."""
    found = {"products": 0.0, "the rest": 0.0, "launches": 0}
    for kind, _, seconds, times in kernels(read(text), "ENTRY", turns):
        found["launches"] += times
        if kind in found:
            found[kind] += 1e3 * (seconds + LAUNCH) * times
    return found


def describe(text: str, turns: int = 1) -> str:
    return "products {products:.1f} ms and the rest {the rest:.1f} ms, in {launches:,} launches".format(
        **estimate(text, turns)
    )


def largest(text: str, turns: int, count: int) -> list[str]:
    """The largest items of the rest."""
    milliseconds = collections.Counter()
    for kind, each, seconds, times in kernels(read(text), "ENTRY", turns):
        if kind == "the rest":
            name, shapes = re.sub(r"[._]\d+$", "", each.name), re.findall(r"\w+\[[\d,]+\]", each.shape)[:2]
            milliseconds[" ".join([name, *shapes])] += 1e3 * (seconds + LAUNCH) * times
    return [f"{total:7.2f} ms  {name}" for name, total in milliseconds.most_common(count)]
