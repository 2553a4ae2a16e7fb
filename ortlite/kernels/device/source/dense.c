// a b for each matrix of a broadcast batch. A position is a row of one of them.
KERNEL dense_product(BUFFER(a), Matrices as, BUFFER(b), Matrices bs, Axes batch_sizes, int rows,
                     int columns, int depth, FINISH_PARAMETERS) {
    INPUT(ELEMENT, a);
    INPUT(ELEMENT, b);
    SHARED Quad left[DEPTH * PITCH];
    SHARED Quad right[DEPTH * PITCH];
    int across = DIVIDE_UP(columns, TILE), down = DIVIDE_UP(rows, TILE);
    int first_column = GROUP % across * TILE, first_row = GROUP / across % down * TILE;
    int batch = GROUP / across / down;
    a += locate(batch, batch_sizes, as.batch_strides) + first_row * as.line_stride;
    b += locate(batch, batch_sizes, bs.batch_strides) + first_column * bs.line_stride;

    Quad total[4];
    multiply_tile(total, left, right, depth, a, rows - first_row, as.line_stride, as.depth_stride,
                  b, columns - first_column, bs.line_stride, bs.depth_stride);
    FOR_SUMS(n, total) {
        int row = first_row + TILE_ROW(n / 4), column = first_column + TILE_COLUMN(n % 4);
        if (row < rows && column < columns) FINISH(total[0].at[0], batch * rows + row, column);
    }
}
