// Copies that change a tensor's layout.

// y is x seen through `strides`, with `before` zeros ahead of each axis and zeros behind it.
KERNEL rearrange(BUFFER(x), BUFFER(y), int count, Axes x_sizes, Axes strides, Axes before,
                 Axes y_sizes) {
    INPUT(ELEMENT, x);
    OUTPUT(ELEMENT, y);
    if (GLOBAL_THREAD >= count) return;
    int rest = GLOBAL_THREAD, offset = 0;
    bool inside = true;
    UNROLL for (int axis = 0; axis < MAX_RANK; axis++) {
        int position = -before.at[axis];
        if (rest != 0) {
            position += rest % y_sizes.at[axis];
            rest /= y_sizes.at[axis];
        }
        inside = inside && position >= 0 && position < x_sizes.at[axis];
        if (inside) offset += position * strides.at[axis];
    }
    y[GLOBAL_THREAD] = inside ? x[offset] : 0;
}

// [batch, rows, columns] to [batch, columns, y_stride], zero past `rows`. A tile passes through
// shared memory, so that reads and writes are both coalesced.
KERNEL transpose(BUFFER(x), BUFFER(y), int rows, int columns, int y_stride) {
    INPUT(ELEMENT, x);
    OUTPUT(ELEMENT, y);
    SHARED ELEMENT tile[WARP][WARP + 1];  // the extra column spreads a column over all banks
    int across = DIVIDE_UP(columns, WARP), down = DIVIDE_UP(y_stride, WARP);
    int left = GROUP % across * WARP, top = GROUP / across % down * WARP;
    int batch = GROUP / across / down;

    for (int line = THREAD / WARP; line < WARP; line += WARPS) {
        int row = top + line, column = left + LANE;
        bool inside = row < rows && column < columns;
        tile[line][LANE] = inside ? x[(batch * rows + row) * columns + column] : 0;
    }
    BARRIER();
    for (int line = THREAD / WARP; line < WARP; line += WARPS) {
        int row = top + LANE, column = left + line;
        if (row < y_stride && column < columns)
            y[(batch * columns + column) * y_stride + row] = tile[LANE][line];
    }
}

// The offset of each element of a strided view, as a table.
KERNEL tabulate_offsets(BUFFER(offsets), int count, Axes sizes, Axes strides) {
    OUTPUT(int, offsets);
    if (GLOBAL_THREAD < count) offsets[GLOBAL_THREAD] = locate(GLOBAL_THREAD, sizes, strides);
}
