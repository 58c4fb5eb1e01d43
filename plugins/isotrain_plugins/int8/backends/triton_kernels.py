"""The Triton kernels. Importing this needs the `triton` extra."""

import triton
import triton.language as tl

ROUNDER = tl.constexpr(12582912.0)  # adding 1.5 * 2**23 rounds an fp32 to the nearest even integer
GROUP = tl.constexpr(8)  # row tiles that run together, so that they share weights in the L2 cache


@triton.jit
def _load_inputs(x: tl.tensor, factors: tl.tensor, k: tl.tensor, inputs: int) -> tl.tensor:
    values = tl.load(x + k, k < inputs, 0.0).to(tl.float32)
    if factors is not None:
        values *= tl.load(factors + k, k < inputs, 0.0)
    return values


@triton.jit
def quantise(
    x: tl.tensor,
    factors: tl.tensor,
    quantised: tl.tensor,
    scales: tl.tensor,
    inputs: int,
    depth: int,
    BLOCK: tl.constexpr,
    GIVEN: tl.constexpr,
) -> None:
    """One row per program, as `Backend.quantise`. `depth` is `inputs`, padded.

    It reads the scales if they are GIVEN. Without `quantised` it only finds them.
    """
    row = tl.program_id(0).to(tl.int64)
    x += row * inputs
    if GIVEN:
        scale = tl.load(scales + row)
    else:
        # Magnitudes are compared as integers, where NaN is the largest and so reaches the scale.
        largest = tl.full((BLOCK,), 1e-30, tl.float32).to(tl.int32, bitcast=True)
        for start in range(0, depth, BLOCK):
            values = _load_inputs(x, factors, start + tl.arange(0, BLOCK), inputs)
            largest = tl.maximum(largest, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        scale = tl.max(largest, 0).to(tl.float32, bitcast=True) * (1 / 127)
        tl.store(scales + row, scale)
    if quantised is not None:
        inverse = tl.div_rn(1.0, scale)
        for start in range(0, depth, BLOCK):
            k = start + tl.arange(0, BLOCK)
            rounded = (_load_inputs(x, factors, k, inputs) * inverse + ROUNDER) - ROUNDER
            tl.store(quantised + row * depth + k, rounded.to(tl.int8), k < depth)


@triton.jit
def multiply(
    quantised: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    row_scales: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    outlier_inputs: tl.tensor,
    kept: tl.tensor,
    rows: int,
    outputs: int,
    padded_outputs: int,
    depth: int,
    outliers: int,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """One tile of `quantised @ weights.T` per program. Without `row_scales` it stores the sums.

    TRANSPOSED weights are [depth, outputs], and are read in place.
    """
    per_group = GROUP * tl.cdiv(outputs, OUTPUTS)
    first_tile = tl.program_id(0) // per_group * GROUP
    tiles = tl.minimum(tl.cdiv(rows, ROWS) - first_tile, GROUP)
    within = tl.program_id(0) % per_group
    m = ((first_tile + within % tiles) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    n = (within // tiles * OUTPUTS + tl.arange(0, OUTPUTS)).to(tl.int64)[None, :]
    in_rows, in_outputs = m < rows, n < outputs

    sums = tl.zeros((ROWS, OUTPUTS), tl.int32)
    for start in range(0, depth, DEPTH):
        k = start + tl.arange(0, DEPTH)
        a = tl.load(quantised + m * depth + k[None, :], in_rows & (k[None, :] < depth), 0)
        at = k[:, None].to(tl.int64) * padded_outputs + n if TRANSPOSED else n * depth + k[:, None]
        b = tl.load(weights + at, (n < padded_outputs) & (k[:, None] < depth), 0)
        sums = tl.dot(a, b, sums, out_dtype=tl.int32)

    to = output + m * outputs + n
    if row_scales is None:
        tl.store(to, sums, in_rows & in_outputs)
    else:
        scales = tl.load(row_scales + m, in_rows, 0.0)
        if output_scales is not None:
            scales = scales * tl.load(output_scales + n, in_outputs, 0.0)
        y = sums.to(tl.float32) * scales
        if kept is not None:
            for start in range(0, outliers, 16):
                i = start + tl.arange(0, 16)
                across, down = i[None, :], i[:, None]
                x = tl.load(
                    outlier_inputs + m * outliers + across, in_rows & (across < outliers), 0
                )
                w = tl.load(kept + down * padded_outputs + n, in_outputs & (down < outliers), 0.0)
                # 16-bit inputs fit TF32, and the finer product's registers would halve occupancy.
                if outlier_inputs.dtype.element_ty == tl.float32:
                    y = tl.dot(x, w, y, input_precision="tf32x3")
                else:
                    y = tl.dot(x.to(tl.float32), w, y, input_precision="tf32")
        if bias is not None:
            y += tl.load(bias + n, in_outputs, 0.0)
        tl.store(to, y.to(output.dtype.element_ty), in_rows & in_outputs)
