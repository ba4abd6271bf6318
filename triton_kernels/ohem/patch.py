"""Kernels for the loss of each patch and its gradient.

An image is `plane_count` planes of `depth` slices of lines: one plane for each channel or, channels-last, one plane
whose lines interleave INNER channels. Lengths along a line count elements. The patches' edges cut each axis into
cells. Overlapping patches share cells, so summing cells first reads each pixel once.

A tile is (ROWS · LANES, VECTOR): vectors that are aligned in a dense tensor of this layout. Without UNALIGNED, lines
and cells are whole vectors. With it, a vector may cross their edges, but is no longer than a cell. An operand is read
in vectors only if its lines are contiguous and its offsets equal the dense ones modulo VECTOR, which `patch_launchers`
tests. The kernels give the compiler no hints.
"""

import triton
import triton.language as tl

from ..common import convert_number, get_vector_offsets, jit_for_any_size, load_vectors
from .pointwise import compute_loss, compute_slope

# How an operand is read.
BY_ELEMENT, BY_VECTOR, BY_VECTOR_WITH_TAIL = map(tl.constexpr, range(3))


@triton.jit
def _locate_cell(index: tl.tensor, axis: tl.tuple) -> tl.tuple:
    """Where a cell begins and ends. Patches that end inside a stride cut it in two."""
    size, patch_size, stride = axis
    rest = patch_size % stride
    begin = tl.where(rest == 0, index * stride, index // 2 * stride + index % 2 * rest)
    length = tl.where(rest == 0, stride, tl.where(index % 2 == 0, rest, stride - rest))
    return begin, tl.minimum(begin + length, size)


@triton.jit
def _locate_layer(
    index: tl.tensor, depth_axis: tl.tuple, cell_layer_count: tl.tensor, HAS_DEPTH: tl.constexpr
) -> tl.tuple:
    """The image, the depth cell, its first slice and its thickness. Without HAS_DEPTH the last three fold away."""
    if HAS_DEPTH:
        image, cell_layer = index // cell_layer_count, index % cell_layer_count
        front, back = _locate_cell(cell_layer, depth_axis)
        thickness = tl.maximum(back - front, 0)
    else:
        image, cell_layer, front, thickness = (
            index,
            tl.zeros_like(index),
            tl.zeros_like(index),
            tl.zeros_like(index) + 1,
        )
    return image, cell_layer, front, thickness


@triton.jit
def _locate_vectors(
    line_offsets: tl.tensor, columns: tl.tensor, VECTOR: tl.constexpr, UNALIGNED: tl.constexpr
) -> tl.tensor:
    """The first column of the aligned vector that holds each of `columns`. It can be negative."""
    return columns - ((line_offsets + columns) & (VECTOR - 1)) if UNALIGNED else columns


@triton.jit
def _load_operand(
    operand: tl.tuple, tile: tl.tuple, ACCESS: tl.constexpr, INNER: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tensor:
    pointer, stride_n, stride_c, stride_d, stride_h, stride_w, extent = operand
    image, plane, z, rows, columns, vector_mask, element_mask, last_row, width = tile
    origin = image * stride_n + plane * stride_c + z * stride_d
    if ACCESS == BY_ELEMENT:
        columns = columns[:, None] + tl.arange(0, VECTOR)[None, :]
        offsets = (origin + rows * stride_h)[:, None] + (columns // INNER * stride_w + columns % INNER * stride_c)
        values = tl.load(pointer + offsets, element_mask, 0)
    else:
        may_reach_tail = origin + last_row * stride_h + width + VECTOR > extent
        indices = (origin + rows * stride_h + columns) // VECTOR
        values = load_vectors(
            pointer, indices, vector_mask, extent, may_reach_tail, VECTOR, ACCESS == BY_VECTOR_WITH_TAIL
        )
    return values


@triton.jit
def _load_images(
    operands: tl.tuple, tile: tl.tuple, ACCESSES: tl.constexpr, INNER: tl.constexpr, VECTOR: tl.constexpr,
    REAL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The input, the target, which of their elements are valid, and their weights. A negative weight becomes NaN."""
    input, target, mask = operands
    _, _, _, _, _, _, is_valid, _, _ = tile
    x = _load_operand(input, tile, ACCESSES[0], INNER, VECTOR).to(REAL)
    y = _load_operand(target, tile, ACCESSES[1], INNER, VECTOR).to(REAL)
    weights = tl.full(x.shape, 1, REAL)
    if ACCESSES[2] is not None:
        values = _load_operand(mask, tile, ACCESSES[2], INNER, VECTOR)
        is_valid &= values != 0
        if values.dtype.is_floating():
            weights = tl.where(values < 0, float("nan"), values.to(REAL))
    return x, y, is_valid, weights


@triton.jit
def _load_parameter(tensor_parameter_ptr: tl.tensor, parameter: tl.tensor, REAL: tl.constexpr) -> tl.tuple:
    """The loss's parameter, and a factor of the results. That is NaN for a negative one, which Python cannot see."""
    value = convert_number(parameter, REAL) if tensor_parameter_ptr is None else tl.load(tensor_parameter_ptr)
    return value, tl.where(value >= 0, 1.0, float("nan")).to(REAL)


@triton.jit
def _store_patches(
    pointers: tl.tuple, strides: tl.tuple, patches: tl.tuple, mask: tl.tensor, total: tl.tensor, count: tl.tensor,
) -> None:  # fmt: skip
    losses_ptr, counts_ptr, score_offset_ptr, scores_ptr, validity_ptr = pointers
    grid_n, grid_d, grid_h, grid_w, offset_n, offset_d, offset_h, offset_w = strides
    image, layer, row, column = patches
    # Division in float32 is approximate, and would break ties between patches of different sizes.
    loss = tl.where(count != 0, total.to(tl.float64) / count.to(tl.float64), 0.0).to(total.dtype)
    index = image * grid_n + layer * grid_d + row * grid_h + column * grid_w
    tl.store(losses_ptr + index, loss, mask)
    tl.store(counts_ptr + index, count, mask)
    if scores_ptr is not None:
        offset_ptr = score_offset_ptr + image * offset_n + layer * offset_d + row * offset_h + column * offset_w
        tl.store(scores_ptr + index, loss - tl.load(offset_ptr, mask, 0), mask)
    if validity_ptr is not None:
        tl.store(validity_ptr + index, count, mask)


@jit_for_any_size
def sum_cells_kernel(
    input_ptr: tl.tensor, target_ptr: tl.tensor, mask_ptr: tl.tensor,
    tensor_parameter_ptr: tl.tensor, parameter: tl.float64,
    # (N, cell layers, cell rows, parts, cell columns), or None where each cell is a whole patch
    cell_sums_ptr: tl.tensor, cell_counts_ptr: tl.tensor,
    losses_ptr: tl.tensor, counts_ptr: tl.tensor, score_offset_ptr: tl.tensor, scores_ptr: tl.tensor,
    validity_ptr: tl.tensor,
    grid_n: tl.tensor, grid_d: tl.tensor, grid_h: tl.tensor, grid_w: tl.tensor,
    offset_n: tl.tensor, offset_d: tl.tensor, offset_h: tl.tensor, offset_w: tl.tensor,
    input_n: tl.tensor, input_c: tl.tensor, input_d: tl.tensor, input_h: tl.tensor, input_w: tl.tensor,
    input_extent: tl.tensor,
    target_n: tl.tensor, target_c: tl.tensor, target_d: tl.tensor, target_h: tl.tensor, target_w: tl.tensor,
    target_extent: tl.tensor,
    mask_n: tl.tensor, mask_c: tl.tensor, mask_d: tl.tensor, mask_h: tl.tensor, mask_w: tl.tensor,
    mask_extent: tl.tensor,
    depth: tl.tensor, patch_d: tl.tensor, stride_d: tl.tensor, cell_layer_count: tl.tensor,
    height: tl.tensor, patch_h: tl.tensor, stride_h: tl.tensor,
    width: tl.tensor, patch_w: tl.tensor, stride_w: tl.tensor,
    plane_count: tl.tensor, cell_row_count: tl.tensor, cell_column_count: tl.tensor,
    part_count: tl.tensor, tile_count: tl.tensor, run_count: tl.tensor,
    ACCESSES: tl.constexpr, INNER: tl.constexpr, VECTOR: tl.constexpr, UNALIGNED: tl.constexpr, INDEX: tl.constexpr,
    LOSS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, RUN: tl.constexpr,
    HAS_DEPTH: tl.constexpr, WEIGHTED: tl.constexpr,
) -> None:  # fmt: skip
    """Sums a part of LANES // RUN adjacent cells. A cell's line is `run_count` runs of RUN vectors."""
    REAL: tl.constexpr = losses_ptr.dtype.element_ty
    CELLS: tl.constexpr = LANES // RUN
    operands = (
        (input_ptr, input_n, input_c, input_d, input_h, input_w, input_extent),
        (target_ptr, target_n, target_c, target_d, target_h, target_w, target_extent),
        (input_ptr if mask_ptr is None else mask_ptr, mask_n, mask_c, mask_d, mask_h, mask_w, mask_extent),
    )
    program = tl.program_id(0).to(INDEX)
    tile_index, band = program % tile_count, program // tile_count
    layer_index, cell_row = band // part_count // cell_row_count, band // part_count % cell_row_count
    image, cell_layer, front, thickness = _locate_layer(
        layer_index, (depth, patch_d, stride_d), cell_layer_count, HAS_DEPTH
    )
    top, bottom = _locate_cell(cell_row, (height, patch_h, stride_h))
    lane = tl.arange(0, ROWS * LANES) % LANES
    left, right = _locate_cell(tile_index * CELLS + lane // RUN, (width, patch_w, stride_w))
    constant, factor = _load_parameter(tensor_parameter_ptr, parameter, REAL)

    sums, counts = tl.zeros((ROWS * LANES,), REAL), tl.zeros((ROWS * LANES,), REAL if WEIGHTED else tl.int32)
    row_step_count = tl.cdiv(tl.maximum(bottom - top, 0), ROWS)
    for step in range(band % part_count, row_step_count * plane_count * thickness * run_count, part_count):
        sheet, first_row = step // run_count // row_step_count, top + step // run_count % row_step_count * ROWS
        plane, z = sheet // thickness, front + sheet % thickness
        rows = first_row + tl.arange(0, ROWS * LANES) // LANES
        columns = left + (step % run_count * RUN + lane % RUN) * VECTOR
        line_offsets = (((image * plane_count + plane) * depth + z) * height + rows) * width
        columns = _locate_vectors(line_offsets, columns, VECTOR, UNALIGNED)
        vector_mask = (rows < bottom) & (tl.maximum(columns, left) < right)
        element_mask = tl.broadcast_to(vector_mask[:, None], (ROWS * LANES, VECTOR))
        if UNALIGNED:
            element = (columns - left)[:, None] + tl.arange(0, VECTOR)[None, :]
            element_mask = (element >= 0) & (element < tl.where(vector_mask, right - left, 0)[:, None])
        tile = image, plane, z, rows, columns, vector_mask, element_mask, bottom - 1, width
        x, y, is_valid, weights = _load_images(operands, tile, ACCESSES, INNER, VECTOR, REAL)
        sums += tl.sum(tl.where(is_valid, weights * compute_loss(x, y, constant, LOSS), 0.0), 1)
        if WEIGHTED:
            counts += tl.sum(tl.where(is_valid, weights, 0.0), 1)
        elif UNALIGNED and mask_ptr is None:
            counts += tl.where(vector_mask, tl.minimum(columns + VECTOR, right) - tl.maximum(columns, left), 0).to(
                tl.int32
            )
        else:
            counts += tl.sum(is_valid.to(tl.int32), 1)

    cell_sums = tl.sum(tl.sum(tl.reshape(sums, (ROWS, CELLS, RUN)), 0), 1) * factor
    cell_counts = tl.sum(tl.sum(tl.reshape(counts, (ROWS, CELLS, RUN)), 0).to(REAL if WEIGHTED else INDEX), 1).to(REAL)
    cell = tile_index * CELLS + tl.arange(0, CELLS)
    if cell_sums_ptr is None:
        pointers = losses_ptr, counts_ptr, score_offset_ptr, scores_ptr, validity_ptr
        strides = grid_n, grid_d, grid_h, grid_w, offset_n, offset_d, offset_h, offset_w
        _store_patches(
            pointers, strides, (image, cell_layer, cell_row, cell), cell < cell_column_count, cell_sums, cell_counts
        )
    else:
        tl.store(cell_sums_ptr + band * cell_column_count + cell, cell_sums, cell < cell_column_count)
        tl.store(cell_counts_ptr + band * cell_column_count + cell, cell_counts, cell < cell_column_count)


@jit_for_any_size
def average_patches_kernel(
    cell_sums_ptr: tl.tensor, cell_counts_ptr: tl.tensor,  # (N, cell layers, bands, cell columns)
    losses_ptr: tl.tensor, counts_ptr: tl.tensor, score_offset_ptr: tl.tensor, scores_ptr: tl.tensor,
    validity_ptr: tl.tensor,
    grid_n: tl.tensor, grid_d: tl.tensor, grid_h: tl.tensor, grid_w: tl.tensor,
    offset_n: tl.tensor, offset_d: tl.tensor, offset_h: tl.tensor, offset_w: tl.tensor,
    patch_count: tl.tensor, layer_count: tl.tensor, row_count: tl.tensor, column_count: tl.tensor,
    cell_layer_count: tl.tensor, layers_per_stride: tl.tensor, layers_per_patch: tl.tensor,
    band_count: tl.tensor, cell_column_count: tl.tensor,
    bands_per_stride: tl.tensor, bands_per_patch: tl.tensor, cells_per_stride: tl.tensor, cells_per_patch: tl.tensor,
    BLOCK: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    patch = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    mask = patch < patch_count
    volume, row, column = patch // column_count // row_count, patch // column_count % row_count, patch % column_count
    image, layer = volume // layer_count, volume % layer_count
    band = (image.to(tl.int64) * cell_layer_count + layer * layers_per_stride) * band_count + row * bands_per_stride
    total = tl.zeros((BLOCK,), losses_ptr.dtype.element_ty)
    count = tl.zeros((BLOCK,), losses_ptr.dtype.element_ty)
    for step in range(layers_per_patch * bands_per_patch):
        step_band = band + step // bands_per_patch * band_count + step % bands_per_patch
        corner = step_band * cell_column_count + column * cells_per_stride
        for cell in range(cells_per_patch):
            total += tl.load(cell_sums_ptr + corner + cell, mask, 0)
            count += tl.load(cell_counts_ptr + corner + cell, mask, 0)
    pointers = losses_ptr, counts_ptr, score_offset_ptr, scores_ptr, validity_ptr
    strides = grid_n, grid_d, grid_h, grid_w, offset_n, offset_d, offset_h, offset_w
    _store_patches(pointers, strides, (image, layer, row, column), mask, total, count)


@triton.jit
def _find_covering_patches(position: tl.tensor, axis: tl.tuple, patch_count: tl.tensor) -> tl.tuple:
    """The first and the last."""
    _, patch_size, stride = axis
    return tl.maximum(position - patch_size + stride, 0) // stride, tl.minimum(position // stride, patch_count - 1)


@triton.jit
def _load_grid(grid: tl.tuple, patches: tl.tuple, mask: tl.tensor) -> tl.tensor:
    pointer, stride_d, stride_h, stride_w = grid
    layer, row, column = patches
    return tl.load(pointer + layer * stride_d + row * stride_h + column * stride_w, mask, 0)


@triton.jit
def _sum_scales(upstream: tl.tuple, covering: tl.tuple, columns: tl.tensor, geometry: tl.tuple) -> tl.tensor:
    """The gradient of the pointwise loss at each of `columns`, which is the same on every line of a cell."""
    grad_output, counts, kept = upstream
    first_layer, last_layer, first_row, last_row = covering
    counts_ptr, _, _, _ = counts
    kept_ptr, _, _, _ = kept
    horizontal, column_count, max_overlap = geometry
    width, _, _ = horizontal
    first_column, last_column = _find_covering_patches(tl.minimum(columns, width - 1), horizontal, column_count)
    scale = tl.zeros(columns.shape, counts_ptr.dtype.element_ty)
    for layer in range(first_layer, last_layer + 1):
        for row in range(first_row, last_row + 1):
            for step in range(max_overlap):
                patches, covers = (layer, row, first_column + step), first_column + step <= last_column
                count, grad = _load_grid(counts, patches, covers), _load_grid(grad_output, patches, covers)
                is_used = count != 0
                if kept_ptr.dtype.element_ty == tl.int1:
                    is_used &= _load_grid(kept, patches, covers) != 0
                scale += tl.where(is_used, grad / count, 0.0)
    return scale


@triton.jit
def _repeat_rows(values: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(values[None, :], (ROWS, values.shape[0])), (ROWS * values.shape[0],))


@triton.jit
def _store_gradient(
    pointer: tl.tensor, gradient: tl.tensor, offsets: tl.tensor, is_whole: tl.tensor, is_edge: tl.tensor,
    UNALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    if pointer is not None:
        tl.store(pointer + offsets, gradient, is_whole[:, None])
        if UNALIGNED:  # a vector that crosses the end of a line is shared with another program
            tl.store(pointer + offsets, gradient, is_edge)


@jit_for_any_size
def patch_gradients_kernel(
    input_ptr: tl.tensor, target_ptr: tl.tensor, mask_ptr: tl.tensor,
    tensor_parameter_ptr: tl.tensor, parameter: tl.float64,
    # (N, layers, rows, columns). With `kept_ptr`, the kept patches share the gradient equally.
    grad_output_ptr: tl.tensor, counts_ptr: tl.tensor, kept_ptr: tl.tensor, kept_count_ptr: tl.tensor,
    grad_input_ptr: tl.tensor, grad_target_ptr: tl.tensor,  # dense; either may be None
    grad_output_n: tl.tensor, grad_output_d: tl.tensor, grad_output_h: tl.tensor, grad_output_w: tl.tensor,
    counts_n: tl.tensor, counts_d: tl.tensor, counts_h: tl.tensor, counts_w: tl.tensor,
    kept_n: tl.tensor, kept_d: tl.tensor, kept_h: tl.tensor, kept_w: tl.tensor,
    input_n: tl.tensor, input_c: tl.tensor, input_d: tl.tensor, input_h: tl.tensor, input_w: tl.tensor,
    input_extent: tl.tensor,
    target_n: tl.tensor, target_c: tl.tensor, target_d: tl.tensor, target_h: tl.tensor, target_w: tl.tensor,
    target_extent: tl.tensor,
    mask_n: tl.tensor, mask_c: tl.tensor, mask_d: tl.tensor, mask_h: tl.tensor, mask_w: tl.tensor,
    mask_extent: tl.tensor,
    depth: tl.tensor, patch_d: tl.tensor, stride_d: tl.tensor, cell_layer_count: tl.tensor,
    height: tl.tensor, patch_h: tl.tensor, stride_h: tl.tensor,
    width: tl.tensor, patch_w: tl.tensor, stride_w: tl.tensor,
    plane_count: tl.tensor, cell_row_count: tl.tensor, part_count: tl.tensor, tile_count: tl.tensor,
    layer_count: tl.tensor, row_count: tl.tensor, column_count: tl.tensor, max_overlap: tl.tensor,
    HAS_DEPTH: tl.constexpr,
    ACCESSES: tl.constexpr, INNER: tl.constexpr, VECTOR: tl.constexpr, UNALIGNED: tl.constexpr, INDEX: tl.constexpr,
    LOSS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Writes one of `part_count` parts of LANES vectors of a row of cells. Reads only under kept patches."""
    REAL: tl.constexpr = counts_ptr.dtype.element_ty
    operands = (
        (input_ptr, input_n, input_c, input_d, input_h, input_w, input_extent),
        (target_ptr, target_n, target_c, target_d, target_h, target_w, target_extent),
        (input_ptr if mask_ptr is None else mask_ptr, mask_n, mask_c, mask_d, mask_h, mask_w, mask_extent),
    )
    vertical, horizontal = (height, patch_h, stride_h), (width, patch_w, stride_w)
    program = tl.program_id(0).to(INDEX)
    tile_index, band = program % tile_count, program // tile_count
    depth_axis, layer_index = (depth, patch_d, stride_d), band // part_count // cell_row_count
    image, _, front, thickness = _locate_layer(layer_index, depth_axis, cell_layer_count, HAS_DEPTH)
    top, bottom = _locate_cell(band // part_count % cell_row_count, vertical)
    constant, factor = _load_parameter(tensor_parameter_ptr, parameter, REAL)
    if kept_ptr is not None:
        factor /= tl.maximum(tl.load(kept_count_ptr), 1)
    upstream = (
        (grad_output_ptr + image * grad_output_n, grad_output_d, grad_output_h, grad_output_w),
        (counts_ptr + image * counts_n, counts_d, counts_h, counts_w),
        (counts_ptr if kept_ptr is None else kept_ptr + image * kept_n, kept_d, kept_h, kept_w),
    )
    first_layer, last_layer = _find_covering_patches(front, depth_axis, layer_count) if HAS_DEPTH else (front, front)
    first_row, last_row = _find_covering_patches(top, vertical, row_count)
    covering, geometry = (first_layer, last_layer, first_row, last_row), (horizontal, column_count, max_overlap)

    # On every line a lane's vector holds this column. With UNALIGNED it may also reach into either adjacent cell.
    anchor = (tile_index * LANES + tl.arange(0, LANES)) * VECTOR
    own_scale = _repeat_rows(_sum_scales(upstream, covering, anchor, geometry), ROWS)
    if UNALIGNED:
        rest, position = patch_w % stride_w, anchor % stride_w
        left = anchor - position + tl.where(position < rest, 0, rest)
        right = anchor - position + tl.where(position < rest, rest, stride_w)
        left_scale = _repeat_rows(_sum_scales(upstream, covering, tl.maximum(left - 1, 0), geometry), ROWS)
        right_scale = _repeat_rows(_sum_scales(upstream, covering, right, geometry), ROWS)
        left, right = _repeat_rows(left, ROWS), _repeat_rows(right, ROWS)
    anchor = (tile_index * LANES + tl.arange(0, ROWS * LANES) % LANES) * VECTOR

    row_step_count = tl.cdiv(tl.maximum(bottom - top, 0), ROWS)
    for step in range(band % part_count, row_step_count * plane_count * thickness, part_count):
        plane, z = step // row_step_count // thickness, front + step // row_step_count % thickness
        rows = top + step % row_step_count * ROWS + tl.arange(0, ROWS * LANES) // LANES
        line_offsets = (((image * plane_count + plane) * depth + z) * height + rows) * width
        columns = _locate_vectors(line_offsets, anchor, VECTOR, UNALIGNED)
        vector_mask = (rows < bottom) & (columns < width)
        is_whole = vector_mask & (columns >= 0) & (columns + VECTOR <= width)
        in_line = tl.broadcast_to(vector_mask[:, None], (ROWS * LANES, VECTOR))
        scale, is_needed = own_scale[:, None], own_scale != 0
        if UNALIGNED:
            element = columns[:, None] + tl.arange(0, VECTOR)[None, :]
            in_line &= (element >= 0) & (element < width)
            scale = tl.where(element < left[:, None], left_scale[:, None], scale)
            scale = tl.where(element >= right[:, None], right_scale[:, None], scale)
            is_needed |= ((columns < left) & (left_scale != 0)) | ((columns + VECTOR > right) & (right_scale != 0))
        tile = image, plane, z, rows, columns, vector_mask & is_needed, in_line & (scale != 0), bottom - 1, width
        x, y, is_valid, weights = _load_images(operands, tile, ACCESSES, INNER, VECTOR, REAL)
        gradient = tl.where(is_valid, scale * factor * weights * compute_slope(x, y, constant, LOSS), 0.0)
        offsets, is_edge = get_vector_offsets((line_offsets + columns) // VECTOR, VECTOR), in_line & ~is_whole[:, None]
        _store_gradient(grad_input_ptr, gradient, offsets, is_whole, is_edge, UNALIGNED)
        _store_gradient(grad_target_ptr, -gradient, offsets, is_whole, is_edge, UNALIGNED)
