// Copies between strided views. The host defines SOURCE, the type of x, and CONVERT.

KERNEL copy(BUFFER(x), BUFFER(y), int count, Axes sizes, Axes x_strides, Axes y_strides) {
    INPUT(SOURCE, x);
    OUTPUT(ELEMENT, y);
    int index = GLOBAL_THREAD;
    if (index < count)
        y[locate(index, sizes, y_strides)] = CONVERT(x[locate(index, sizes, x_strides)]);
}

// For matrices whose rows are contiguous in x, and whose columns are in y. A tile passes through
// shared memory, so that reads and writes are both coalesced.
KERNEL transpose(BUFFER(x), BUFFER(y), int rows, int columns, int x_row_stride, int y_column_stride,
                 Axes batch_sizes, Axes x_strides, Axes y_strides) {
    INPUT(SOURCE, x);
    OUTPUT(ELEMENT, y);
    SHARED ELEMENT tile[WARP][WARP + 1];  // the extra column spreads a column over all banks
    int across = DIVIDE_UP(columns, WARP), down = DIVIDE_UP(rows, WARP);
    int left = GROUP % across * WARP, top = GROUP / across % down * WARP;
    x += locate(GROUP / across / down, batch_sizes, x_strides);
    y += locate(GROUP / across / down, batch_sizes, y_strides);

    for (int line = THREAD / WARP; line < WARP; line += WARPS) {
        int row = top + line, column = left + LANE;
        if (row < rows && column < columns) tile[line][LANE] = CONVERT(x[row * x_row_stride + column]);
    }
    BARRIER();
    for (int line = THREAD / WARP; line < WARP; line += WARPS) {
        int row = top + LANE, column = left + line;
        if (row < rows && column < columns) y[column * y_column_stride + row] = tile[LANE][line];
    }
}

KERNEL clear(BUFFER(y), int count) {
    if (GLOBAL_THREAD < count) AS(ELEMENT, y)[GLOBAL_THREAD] = 0;
}
