// Kernels with one sparse operand, in BSR with blocks of BLOCK_ROWS x BLOCK_COLUMNS. CSR is 1 x 1.
//
// The host also defines ROWS, a divisor of BLOCK_ROWS: how many rows a thread computes, and so
// how often it uses each load of the dense operand. PADDED says that the matrix is CSR and that
// the length of every row is a multiple of WARP.

#define MATRIX_BUFFERS BUFFER(values), BUFFER(indices), BUFFER(indptr)
#define MATRIX_INPUTS       \
    INPUT(ELEMENT, values); \
    INPUT(int, indices);    \
    INPUT(int, indptr)

// The blocks that cross a row. A row past the last has none.
#define FIRST_BLOCK(row) (row < rows ? indptr[row / BLOCK_ROWS] : 0)
#define STOP_BLOCK(row) (row < rows ? indptr[row / BLOCK_ROWS + 1] : 0)
#define VALUE(block, row, j) values[(block * BLOCK_ROWS + (row) % BLOCK_ROWS) * BLOCK_COLUMNS + j]
#define COLUMN(block, j) (indices[block] * BLOCK_COLUMNS + j)

#define FOR_LANES_OF(row, entry)                                       \
    for (int entry = FIRST_BLOCK(row) * BLOCK_COLUMNS + LANE,          \
             stop = STOP_BLOCK(row) * BLOCK_COLUMNS; entry < stop; entry += WARP)

typedef struct ALIGNED(16) { int at[4]; } IndexQuad;

#if !WINDOWS

// S x, for `count` columns of x.
//
// x has lines of `quads` Quads. `lanes` neighbouring threads share a row of S, so its entries are
// broadcast loads, and each takes one Quad of the line that an entry selects. Results leave through
// shared memory, so that stores are coalesced whichever way y lies.
KERNEL sparse_product(MATRIX_BUFFERS, int rows, BUFFER(x), int count, int quads, int lanes,
                      FINISH_PARAMETERS) {
    MATRIX_INPUTS;
    INPUT(Quad, x);
    SHARED ELEMENT tile[GROUP_SIZE * ROWS * 5];
    int height = GROUP_SIZE / lanes * ROWS, width = lanes * 4, pitch = width + 1;
    // Consecutive groups read the same columns of x, which so stay in the cache.
    int down = DIVIDE_UP(rows, height), top = GROUP % down * height, left = GROUP / down * width;
    int tile_row = THREAD / lanes * ROWS, lane = THREAD % lanes, row = top + tile_row;
    x += min(left / 4 + lane, quads - 1);

    Quad total[ROWS];
    FOR(i, ROWS) FOR(k, 4) total[i].at[k] = 0;
    int first = FIRST_BLOCK(row), stop = STOP_BLOCK(row);
#if PADDED
    // Rows are aligned and have no tail, so entries are loaded four at a time as well.
    for (int entry = first; entry < stop; entry += 4) {
        Quad weights = *(GLOBAL const Quad*)(values + entry);
        IndexQuad lines = *(GLOBAL const IndexQuad*)(indices + entry);
        FOR(j, 4) {
            if (weights.at[j] == 0) continue;  // padding must not turn an inf in line 0 into NaN
            Quad line = x[lines.at[j] * quads];
            FOR(k, 4) total[0].at[k] += weights.at[j] * line.at[k];
        }
    }
#else
    UNROLL_4 for (int block = first; block < stop; block++) {
        for (int j = 0; j < BLOCK_COLUMNS; j++) {
            Quad line = x[COLUMN(block, j) * quads];
            FOR(i, ROWS) {
                ELEMENT weight = VALUE(block, row + i, j);
                FOR(k, 4) total[i].at[k] += weight * line.at[k];
            }
        }
    }
#endif
    FOR(i, ROWS) FOR(k, 4) tile[(tile_row + i) * pitch + lane * 4 + k] = total[i].at[k];
    BARRIER();

    bool along_rows = walk.steps[0] == 1;
    for (int item = THREAD; item < height * width; item += GROUP_SIZE) {
        int i = along_rows ? item % height : item / width;
        int j = along_rows ? item / height : item % width;
        if (top + i < rows && left + j < count) FINISH(tile[i * pitch + j], left + j, top + i);
    }
}

// The same for a few columns, and x as it lies: a warp takes one result, with its lanes across
// the entries of the row.
KERNEL sparse_vector_product(MATRIX_BUFFERS, int rows, COLUMN_PARAMETERS, FINISH_PARAMETERS) {
    MATRIX_INPUTS;
    COLUMN_INPUTS;
    WARP_SCRATCH(scratch);
    int position = GROUP % count, row = GROUP / count * WARPS + THREAD / WARP;
    Column column = column_at(position, columns);

    ELEMENT total = 0;
    FOR_LANES_OF(row, entry) {
        int block = entry / BLOCK_COLUMNS, j = entry % BLOCK_COLUMNS;
        ELEMENT weight = VALUE(block, row, j);
        if (!PADDED || weight != 0) total += weight * FEATURE(column, COLUMN(block, j));
    }
    WARP_REDUCE(total, SUM, scratch);
    if (LANE == 0 && row < rows) FINISH(total, position, row);
}

// Inf or NaN times a pruned weight is NaN. Mends the bare sums of S x, where S is a weight in plain
// CSR: a group counts such values in one column of x, and a row that met fewer of them skipped one.
KERNEL spoil_pruned(MATRIX_BUFFERS, int rows, int depth, COLUMN_PARAMETERS, FINISH_PARAMETERS) {
    MATRIX_INPUTS;
    COLUMN_INPUTS;
    SHARED int wild;
    Column column = column_at(GROUP, columns);
    if (THREAD == 0) wild = 0;
    BARRIER();
    for (int k = THREAD; k < depth; k += GROUP_SIZE)
        if (!isfinite((float)FEATURE(column, k))) ATOMIC_ADD(&wild, 1);
    BARRIER();
    for (int row = THREAD; wild && row < rows; row += GROUP_SIZE) {
        int met = 0;
        for (int entry = indptr[row]; entry < indptr[row + 1]; entry++)
            met += !isfinite((float)FEATURE(column, indices[entry]));
        if (met < wild) AS(float, y)[place_of(GROUP, row, walk).at[0]] = NAN;
    }
}

// y += S: a warp a row. Only padding, which is 0, shares its place with another entry.
KERNEL sparse_add(MATRIX_BUFFERS, BUFFER(y), int rows, int columns) {
    MATRIX_INPUTS;
    OUTPUT(ELEMENT, y);
    int row = GLOBAL_WARP;
    FOR_LANES_OF(row, entry) {
        int block = entry / BLOCK_COLUMNS, j = entry % BLOCK_COLUMNS;
        ELEMENT value = VALUE(block, row, j);
        if (value != 0) y[row * columns + COLUMN(block, j)] += value;
    }
}

#else

// A row of S is an output channel, and a column is a tap. A warp takes one channel at 4 * WARP
// positions, so that each of its loads is coalesced.
KERNEL sparse_convolution(MATRIX_BUFFERS, int rows, int rows_per_group, COLUMN_PARAMETERS,
                          FINISH_PARAMETERS) {
    MATRIX_INPUTS;
    COLUMN_INPUTS;
    int down = DIVIDE_UP(rows, WARPS);
    int row = GROUP % down * WARPS + THREAD / WARP, position = GROUP / down * 4 * WARP + LANE;
    if (row >= rows) return;
    x += row / rows_per_group * columns.group_stride;

    Column windows[4];
    ELEMENT total[4];
    FOR(k, 4) {
        windows[k] = column_at(min(position + k * WARP, count - 1), columns);
        total[k] = 0;
    }
    int stop = STOP_BLOCK(row);
    for (int block = FIRST_BLOCK(row); block < stop; block++) {
        for (int j = 0; j < BLOCK_COLUMNS; j++) {
            ELEMENT weight = VALUE(block, row, j);
            FOR(k, 4) total[k] += weight * FEATURE(windows[k], COLUMN(block, j));
        }
    }
    FOR(k, 4) if (position + k * WARP < count) FINISH(total[k], position + k * WARP, row);
}

#endif
