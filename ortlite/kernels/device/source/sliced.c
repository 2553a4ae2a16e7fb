// Products and convolutions with a pruned weight, which sliced_matrix.py has cut into slices of
// SLICE columns. In a slice, a row is a run of one or more Triples, and the next row follows it.
//
// The host defines SLICE; ROWS, how many rows a warp sums in registers; ALONG_DEPTH, which says that
// x's columns are contiguous and aligned; and TAPS, which says that a table locates x's lines.

#define WIDTH (4 * WARP)  // columns of the result that a group computes
#define HEIGHT (WARPS * ROWS)
#define PITCH (WARP + 1)  // in Quads; odd, so that successive lines start on different banks
#define STAGE_PITCH (HEIGHT + 1)

// The low three bytes of `lines` go with the weights, and its sign marks the last of a row.
// An unused weight is 0, and its line is SLICE.
typedef struct ALIGNED(16) { float weights[3]; int lines; } Triple;
#define LINE_OF(triple, j) (((triple).lines >> 8 * (j)) & 255)

// Lines are shuffled, so that threads which each transpose four features store on different banks.
#define LINE_FOR(k) ((k) % 4 * (SLICE / 4) + (k) / 4)
#define FEATURE_IN(line) ((line) % (SLICE / 4) * 4 + (line) / (SLICE / 4))
#define FEATURE(x, k) (x)[TAPS ? taps[k] : (k) * depth_stride]

#define WEIGHT_BUFFERS BUFFER(triples), BUFFER(starts), int all_rows, int depth
#define WEIGHT_INPUTS INPUT(Triple, triples); INPUT(int, starts)

// Inf or NaN times a pruned weight is NaN. Bit i says whether that befalls row `row + i`, for the
// column of x that starts at `x`. This is slow, and runs only once such a value has been seen.
FUNCTION unsigned spoilt_rows(GLOBAL const Triple* triples, GLOBAL const int* starts, int all_rows,
                              int depth, GLOBAL const float* x, GLOBAL const int* taps,
                              int depth_stride, int row, int count, int first_slice, int stop_slice) {
    unsigned spoilt = 0;
    ROLLED for (int slice = first_slice; slice < stop_slice; slice++) {
        uint64 wild = 0;
        ROLLED for (int k = 0; k < min(SLICE, depth - slice * SLICE); k++)
            if (!isfinite(FEATURE(x, slice * SLICE + k))) wild |= (uint64)1 << LINE_FOR(k);
        ROLLED for (int i = 0; wild && i < count; i++) {
            uint64 unmet = wild;
            GLOBAL const int* run = starts + slice * all_rows + row + i;
            ROLLED for (int index = run[0]; index < run[1]; index++) FOR(j, 3) {
                int line = LINE_OF(triples[index], j);
                if (line < SLICE) unmet &= ~((uint64)1 << line);
            }
            if (unmet) spoilt |= 1u << i;
        }
    }
    return spoilt;
}

// y = alpha W x + beta c. c is not read if beta is 0.
//
// A group copies a slice of x to shared memory, where a line holds one feature of WIDTH columns.
// A non-zero is then one 128-bit load and four multiply-adds for each lane, and those loads are the
// limit. Element t of a lane's Quad is column t * WARP + LANE. A convolution's groups of channels
// each have `rows` rows. Each of `splits` parts of the depth gets a y of its own, `y_size` apart.
BOUNDED_KERNEL(2) sliced_product(WEIGHT_BUFFERS, BUFFER(x), BUFFER(taps), BUFFER(c), BUFFER(y),
                                 int rows, int columns, Axes sizes, Axes x_strides, Axes y_strides,
                                 int depth_stride, int x_group_stride, int y_row_stride,
                                 int c_row_stride, int c_column_stride, float alpha, float beta,
                                 int splits, int y_size) {
    WEIGHT_INPUTS;
    INPUT(float, x);
    INPUT(int, taps);
    INPUT(float, c);
    OUTPUT(float, y);
    SHARED Quad tile[(SLICE + 1) * PITCH];
    SHARED int x_at[WIDTH], y_at[WIDTH], saw_wild;

    // Consecutive groups read the same columns of x, which so stay in the cache.
    int down = DIVIDE_UP(rows, HEIGHT), across = DIVIDE_UP(columns, WIDTH);
    int left = GROUP / down % across * WIDTH, split = GROUP / down / across % splits;
    int channel_group = GROUP / down / across / splits;
    int height = min(HEIGHT, rows - GROUP % down * HEIGHT);
    int top = channel_group * rows + GROUP % down * HEIGHT;
    int own = THREAD / WARP * ROWS, count = min(ROWS, height - own), row = top + (count > 0 ? own : 0);
    int share = DIVIDE_UP(DIVIDE_UP(depth, SLICE), splits), first_slice = split * share;
    int stop_slice = min(first_slice + share, DIVIDE_UP(depth, SLICE));
    x += channel_group * x_group_stride;
    y += split * y_size;

    if (THREAD < WIDTH) {  // past the last column, the last is repeated
        int column = min(left + THREAD, columns - 1);
        x_at[THREAD] = locate(column, sizes, x_strides);
        y_at[THREAD] = locate(column, sizes, y_strides);
    }
    if (THREAD < WARP) FOR(t, 4) tile[SLICE * PITCH + THREAD].at[t] = 0;
    if (THREAD == 0) saw_wild = 0;
    BARRIER();

    // A thread's part of a slice waits in registers while the slice before it is multiplied.
    Quad part[SLICE / WARPS];
#if ALONG_DEPTH
#define PART_FEATURE(n) (THREAD % (SLICE / 4) * 4 + (n) % 4)
#define PART_LANE(n) (((n) / 4 * GROUP_SIZE + THREAD) / (SLICE / 4))
#define FETCH(slice)                                                                        \
    FOR(block, SLICE / WARPS / 4) FOR(t, 4) {                                               \
        int k = (slice) * SLICE + PART_FEATURE(0);                                          \
        Quad four = {{0, 0, 0, 0}};                                                         \
        if (k < depth) four = *(GLOBAL const Quad*)(x + x_at[t * WARP + PART_LANE(block * 4)] + k); \
        FOR(j, 4) part[block * 4 + j].at[t] = four.at[j];                                   \
    }
#else
#define PART_FEATURE(n) ((n) * WARPS + THREAD / WARP)
#define PART_LANE(n) LANE
#define FETCH(slice)                                                                        \
    FOR(n, SLICE / WARPS) FOR(t, 4) {                                                       \
        int k = (slice) * SLICE + PART_FEATURE(n);                                          \
        part[n].at[t] = k < depth ? FEATURE(x + x_at[t * WARP + LANE], k) : 0;              \
    }
#endif

    Quad total[ROWS];
    FOR(i, ROWS) FOR(t, 4) total[i].at[t] = 0;
    float probe = 0;  // NaN once any value is not finite
    FETCH(first_slice);
    int start = starts[first_slice * all_rows + row];
    for (int slice = first_slice; slice < stop_slice; slice++) {
        GLOBAL const Triple* cursor = triples + start;
        PREFETCH(cursor + 2 * LANE);
        FOR(n, SLICE / WARPS) {
            FOR(t, 4) probe += 0.0f * part[n].at[t];
            tile[LINE_FOR(PART_FEATURE(n)) * PITCH + PART_LANE(n)] = part[n];
        }
        BARRIER();
        if (slice + 1 < stop_slice) {
            FETCH(slice + 1);
            start = starts[(slice + 1) * all_rows + row];
        }
        Triple next = *cursor;
        FOR(i, ROWS) for (bool more = i < count; more;) {
            Triple triple = next;
            next = *++cursor;
            more = triple.lines >= 0;
            Quad lines[3];
            FOR(j, 3) lines[j] = tile[LINE_OF(triple, j) * PITCH + LANE];
            FOR(j, 3) FOR(t, 4) total[i].at[t] += triple.weights[j] * lines[j].at[t];
        }
        BARRIER();
    }

    if (probe != 0) saw_wild = 1;
    BARRIER();
    if (saw_wild) FOR(t, 4) {
        unsigned spoilt = spoilt_rows(triples, starts, all_rows, depth, x + x_at[t * WARP + LANE],
                                      taps, depth_stride, row, count, first_slice, stop_slice);
        FOR(i, ROWS) if (spoilt >> i & 1) total[i].at[t] = NAN;
    }

    // Results leave through shared memory, so that stores are coalesced whichever way y lies.
    LOCAL float* stage = (LOCAL float*)tile;
    FOR(t, 4) {
        FOR(i, ROWS) stage[LANE * STAGE_PITCH + own + i] = total[i].at[t];
        BARRIER();
        UNROLL_4 for (int item = THREAD; item < WARP * HEIGHT; item += GROUP_SIZE) {
            int i = y_row_stride == 1 ? item % HEIGHT : item / WARP;
            int lane = y_row_stride == 1 ? item / HEIGHT : item % WARP, j = t * WARP + lane;
            if (i >= height || left + j >= columns) continue;
            float value = alpha * stage[lane * STAGE_PITCH + i];
            if (beta != 0 && split == 0)
                value += beta * c[(top + i) * c_row_stride + (left + j) * c_column_stride];
            y[y_at[j] + (top + i) * y_row_stride] = value;
        }
        BARRIER();
    }
}

// Adds the parts in a fixed order, so that a result does not depend on timing.
KERNEL add_splits(BUFFER(parts), BUFFER(y), int splits, int size) {
    INPUT(float, parts);
    OUTPUT(float, y);
    if (GLOBAL_THREAD >= size) return;
    float total = 0;
    UNROLL_4 for (int split = 0; split < splits; split++) total += parts[split * size + GLOBAL_THREAD];
    y[GLOBAL_THREAD] = total;
}

// The same product for a few columns. A group takes WARPS rows of one, and WARP threads share the
// slices of each row.
KERNEL sliced_vector_product(WEIGHT_BUFFERS, BUFFER(x), BUFFER(taps), BUFFER(c), BUFFER(y), int rows,
                             int columns, Axes sizes, Axes x_strides, Axes y_strides,
                             int depth_stride, int x_group_stride, int y_row_stride,
                             int c_row_stride, int c_column_stride, float alpha, float beta) {
    WEIGHT_INPUTS;
    INPUT(float, x);
    INPUT(int, taps);
    INPUT(float, c);
    OUTPUT(float, y);
    SHARED float totals[GROUP_SIZE];
    SHARED int saw_wild;
    int down = DIVIDE_UP(rows, WARPS), column = GROUP % columns, slices = DIVIDE_UP(depth, SLICE);
    int channel_group = GROUP / columns / down, own = GROUP / columns % down * WARPS + THREAD % WARPS;
    int row = channel_group * rows + own;
    x += channel_group * x_group_stride + locate(column, sizes, x_strides);
    if (THREAD == 0) saw_wild = 0;
    BARRIER();

    float probe = 0, total = 0;
    for (int k = THREAD; k < depth; k += GROUP_SIZE) probe += 0.0f * FEATURE(x, k);
    for (int slice = THREAD / WARPS; own < rows && slice < slices; slice += WARP) {
        GLOBAL const int* run = starts + slice * all_rows + row;
        for (int index = run[0], stop = run[1]; index < stop; index++) {
            Triple triple = triples[index];
            FOR(j, 3) {
                int line = LINE_OF(triple, j);
                if (line < SLICE)
                    total += triple.weights[j] * FEATURE(x, slice * SLICE + FEATURE_IN(line));
            }
        }
    }
    totals[THREAD] = total;
    if (probe != 0) saw_wild = 1;
    BARRIER();

    if (THREAD >= WARPS || own >= rows) return;
    for (int other = 1; other < WARP; other++) total += totals[other * WARPS + THREAD];
    if (saw_wild && spoilt_rows(triples, starts, all_rows, depth, x, taps, depth_stride, row, 1, 0, slices))
        total = NAN;
    total *= alpha;
    if (beta != 0) total += beta * c[row * c_row_stride + column * c_column_stride];
    y[locate(column, sizes, y_strides) + row * y_row_stride] = total;
}

// Writes the non-zeros into y, which holds zeros: a thread for each run.
KERNEL unslice(WEIGHT_BUFFERS, BUFFER(y)) {
    WEIGHT_INPUTS;
    OUTPUT(float, y);
    int run = GLOBAL_THREAD;
    if (run >= DIVIDE_UP(depth, SLICE) * all_rows) return;
    y += run % all_rows * depth + run / all_rows * SLICE;
    for (int index = starts[run]; index < starts[run + 1]; index++) FOR(j, 3) {
        int line = LINE_OF(triples[index], j);
        if (line < SLICE) y[FEATURE_IN(line)] = triples[index].weights[j];
    }
}
