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

// A tile of a b, where a has `rows` rows and b has `columns` columns left from the tile's corner.
// The whole group must get here.
FUNCTION void multiply_tile(Quad* total, LOCAL Quad* left, LOCAL Quad* right, int depth,
                            GLOBAL const ELEMENT* a, int rows, int a_row_stride, int a_depth_stride,
                            GLOBAL const ELEMENT* b, int columns, int b_column_stride,
                            int b_depth_stride) {
    FOR_4X4(i, j) total[i].at[j] = 0;
    for (int k = 0; k < depth; k += DEPTH) {
        load_slice(left, a + k * a_depth_stride, rows, depth - k, a_row_stride, a_depth_stride);
        load_slice(right, b + k * b_depth_stride, columns, depth - k, b_column_stride,
                   b_depth_stride);
        BARRIER();
        multiply_slices(total, left, right);
        BARRIER();
    }
}

// Moves the next of a thread's sums to total[0].at[0]. A loop over them can then be rolled, so that
// it holds an epilogue once, and they still stay in registers.
FUNCTION void next_sum(Quad* total) {
    FOR(n, 15) total[n / 4].at[n % 4] = total[(n + 1) / 4].at[(n + 1) % 4];
}
#define FOR_SUMS(n, total) ROLLED for (int n = 0; n < 16; n++, next_sum(total))

// A batch of strided matrices. A line is a row of a left operand, or a column of a right one.
typedef struct { Axes batch_strides; int line_stride, depth_stride; } Matrices;
