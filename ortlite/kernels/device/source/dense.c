// Dense products. A group computes a TILE x TILE block of the result, and each thread 4 x 4 of it
// in registers, from slices of both operands that are DEPTH deep and lie in shared memory.

#define TILE 64
#define DEPTH 16
#define LOADS (TILE * DEPTH / GROUP_SIZE)  // of each operand, by each thread, for one slice
#define QUADS (TILE / 4)
#define PITCH (QUADS + 1)  // keeps a slice's lines aligned, and on different banks

#define FOR_4X4(i, j) UNROLL for (int i = 0; i < 4; i++) UNROLL for (int j = 0; j < 4; j++)
#define TILE_ROW(i) (THREAD / QUADS * 4 + i)
#define TILE_COLUMN(j) (THREAD % QUADS * 4 + j)

// Copy a slice of a strided matrix, with neighbouring threads along its contiguous axis.
FUNCTION void load_slice(LOCAL Quad* slice, GLOBAL const ELEMENT* matrix, int lines, int depth,
                         int line_stride, int depth_stride) {
    UNROLL for (int load = 0; load < LOADS; load++) {
        int item = load * GROUP_SIZE + THREAD;
        int line = depth_stride == 1 ? item / DEPTH : item % TILE;
        int k = depth_stride == 1 ? item % DEPTH : item / TILE;
        bool inside = line < lines && k < depth;
        slice[k * PITCH + line / 4].at[line % 4] =
            inside ? matrix[line * line_stride + k * depth_stride] : 0;
    }
}

FUNCTION void multiply_slices(Quad* total, LOCAL const Quad* left, LOCAL const Quad* right) {
    UNROLL for (int k = 0; k < DEPTH; k++) {
        Quad a = left[k * PITCH + THREAD / QUADS], b = right[k * PITCH + THREAD % QUADS];
        FOR_4X4(i, j) total[i].at[j] += a.at[i] * b.at[j];
    }
}

// y = alpha a b + beta c for each matrix of a broadcast batch. c is not read if beta is 0.
KERNEL dense_product(BUFFER(a), BUFFER(b), BUFFER(c), BUFFER(y), int rows, int columns, int depth,
                     Axes batch_sizes, Axes a_batch_strides, Axes b_batch_strides,
                     int a_row_stride, int a_depth_stride, int b_depth_stride, int b_column_stride,
                     int c_row_stride, int c_column_stride, ELEMENT alpha, ELEMENT beta) {
    INPUT(ELEMENT, a);
    INPUT(ELEMENT, b);
    INPUT(ELEMENT, c);
    OUTPUT(ELEMENT, y);
    SHARED Quad left[DEPTH * PITCH];
    SHARED Quad right[DEPTH * PITCH];
    int across = DIVIDE_UP(columns, TILE), down = DIVIDE_UP(rows, TILE);
    int first_column = GROUP % across * TILE, first_row = GROUP / across % down * TILE;
    int batch = GROUP / across / down;
    a += locate(batch, batch_sizes, a_batch_strides) + first_row * a_row_stride;
    b += locate(batch, batch_sizes, b_batch_strides) + first_column * b_column_stride;

    Quad total[4];
    FOR_4X4(i, j) total[i].at[j] = 0;
    for (int k = 0; k < depth; k += DEPTH) {
        load_slice(left, a + k * a_depth_stride, rows - first_row, depth - k, a_row_stride,
                   a_depth_stride);
        load_slice(right, b + k * b_depth_stride, columns - first_column, depth - k,
                   b_column_stride, b_depth_stride);
        BARRIER();
        multiply_slices(total, left, right);
        BARRIER();
    }

    FOR_4X4(i, j) {
        int row = first_row + TILE_ROW(i), column = first_column + TILE_COLUMN(j);
        if (row >= rows || column >= columns) continue;
        ELEMENT value = alpha * total[i].at[j];
        if (beta != 0) value += beta * c[row * c_row_stride + column * c_column_stride];
        y[(batch * rows + row) * columns + column] = value;
    }
}

// A convolution is a product whose right operand is gathered: its element (tap, position) is
// x[taps[tap] + where the position's window starts]. `rows` is the output channels of a group.
KERNEL dense_convolution(BUFFER(weight), int depth, BUFFER(x), BUFFER(taps), BUFFER(bias),
                         BUFFER(y), int rows, int positions, Axes sizes, Axes x_strides,
                         Axes y_strides, int x_group_stride, int y_channel_stride, int has_bias) {
    INPUT(ELEMENT, weight);
    INPUT(ELEMENT, x);
    INPUT(int, taps);
    INPUT(ELEMENT, bias);
    OUTPUT(ELEMENT, y);
    SHARED Quad left[DEPTH * PITCH];
    SHARED Quad right[DEPTH * PITCH];
    int across = DIVIDE_UP(positions, TILE), down = DIVIDE_UP(rows, TILE);
    int first_position = GROUP % across * TILE, first_row = GROUP / across % down * TILE;
    int channel_group = GROUP / across / down, first_channel = channel_group * rows + first_row;
    weight += first_channel * depth;
    // A thread gathers for one position throughout. Past the last, it repeats the last.
    int line = THREAD % TILE;
    x += channel_group * x_group_stride
         + locate(min(first_position + line, positions - 1), sizes, x_strides);

    Quad total[4];
    FOR_4X4(i, j) total[i].at[j] = 0;
    for (int k = 0; k < depth; k += DEPTH) {
        load_slice(left, weight + k, rows - first_row, depth - k, depth, 1);
        UNROLL for (int load = 0; load < LOADS; load++) {
            int tap = (load * GROUP_SIZE + THREAD) / TILE;
            right[tap * PITCH + line / 4].at[line % 4] = k + tap < depth ? x[taps[k + tap]] : 0;
        }
        BARRIER();
        multiply_slices(total, left, right);
        BARRIER();
    }

    UNROLL for (int j = 0; j < 4; j++) {
        int position = first_position + TILE_COLUMN(j);
        if (position >= positions) continue;
        int offset = locate(position, sizes, y_strides);
        UNROLL for (int i = 0; i < 4; i++) {
            int channel = first_channel + TILE_ROW(i);
            if (first_row + TILE_ROW(i) < rows)
                y[offset + channel * y_channel_stride] =
                    total[i].at[j] + (has_bias ? bias[channel] : 0);
        }
    }
}
