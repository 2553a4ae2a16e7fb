// The product of queries and keys, its FORMULA, the PASSES along its rows, and their product with
// the values. A task is TILE queries of one matrix of the batch. Their scores stay in the group's
// own part of `scores`, a key after another, and so in the cache.

#define LOAD(n) scores[column * TILE + THREAD % TILE]
#define STORE(value) LOAD(0) = value

KERNEL attend(BUFFER(q), Matrices qs, BUFFER(k), Matrices ks, BUFFER(v), Matrices vs,
              BUFFER(y), Matrices ys, SCRATCH(scores), Axes batch_sizes, int tasks, int groups,
              int queries, int keys, int depth, int width, Walk walk
              FORMULA_PARAMETERS PASS_PARAMETERS) {
    INPUT(float, q);
    INPUT(float, k);
    INPUT(float, v);
    OUTPUT(float, y);
    OUTPUT(float, scores);
    SHARED Quad left[DEPTH * PITCH];
    SHARED Quad right[DEPTH * PITCH];
    TEAM_SCRATCH;
    const int team = GROUP_SIZE / TILE, spacing = TILE;
    int member = THREAD / TILE, down = DIVIDE_UP(queries, TILE);
    scores += GROUP * keys * TILE;

    for (int task = GROUP; task < tasks; task += groups) {
        int batch = task / down, top = task % down * TILE, rows = min(TILE, queries - top);
#define LINE(matrix, line) \
    (matrix + locate(batch, batch_sizes, matrix##s.batch_strides) + (line) * matrix##s.line_stride)
        Quad total[4];
        for (int first = 0; first < keys; first += TILE) {
            // Keys go on the left, so that neighbouring threads store neighbouring queries.
            multiply_tile(total, left, right, depth, LINE(k, first), keys - first, ks.line_stride,
                          ks.depth_stride, LINE(q, top), rows, qs.line_stride, qs.depth_stride);
            FOR_SUMS(n, total) {
                int key = first + TILE_ROW(n / 4), row = TILE_COLUMN(n % 4);
                if (key >= keys || row >= rows) continue;
                Place place = place_of(batch * queries + top + row, key, walk);
                scores[key * TILE + row] = FORMULA(total[0].at[0], place);
            }
        }
        SCRATCH_BARRIER();
        bool has_row = THREAD % TILE < rows;
        PASSES
        SCRATCH_BARRIER();
        for (int first = 0; first < width; first += TILE) {
            multiply_tile(total, left, right, keys, scores, rows, 1, TILE, LINE(v, first),
                          width - first, vs.line_stride, vs.depth_stride);
            GLOBAL float* results = LINE(y, top);
            FOR_4X4(i, j) {
                int row = TILE_ROW(i), column = first + TILE_COLUMN(j);
                if (row < rows && column < width)
                    results[row * ys.line_stride + column * ys.depth_stride] = total[i].at[j];
            }
        }
        SCRATCH_BARRIER();
    }
}
