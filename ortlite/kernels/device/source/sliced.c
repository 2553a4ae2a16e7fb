// Products and convolutions with a pruned weight, which sliced_matrix.py has cut into slices of
// SLICE columns. In a slice, a row is a run of one or more Triples, and the next row follows it.
//
// The host defines SLICE; ROWS, the most rows that a warp sums in registers; and ALONG_DEPTH, which
// says that x's columns are contiguous and aligned.

#define WIDTH (4 * WARP)  // columns of the result that a group computes
#define PITCH (WARP + 1)  // in Quads; odd, so that successive lines start on different banks
#define STAGE_PITCH (WARPS * ROWS + 1)

// The low three bytes of `lines` go with the weights, and its sign marks the last of a row.
// An unused weight is 0, and its line is SLICE.
typedef struct ALIGNED(16) { float weights[3]; int lines; } Triple;
#define LINE_OF(triple, j) (((triple).lines >> 8 * (j)) & 255)

// Lines are shuffled, so that threads which each transpose four features store on different banks.
#define LINE_FOR(k) ((k) % 4 * (SLICE / 4) + (k) / 4)
#define FEATURE_IN(line) ((line) % (SLICE / 4) * 4 + (line) / (SLICE / 4))

#define WEIGHT_BUFFERS BUFFER(triples), BUFFER(starts), int all_rows, int depth
#define WEIGHT_INPUTS INPUT(Triple, triples); INPUT(int, starts)

// Inf or NaN times a pruned weight is NaN. Bit i says whether that befalls row `row + i`, for one
// column of x. This is slow, and runs only once such a value has been seen.
FUNCTION unsigned spoilt_rows(GLOBAL const Triple* triples, GLOBAL const int* starts, int all_rows,
                              int depth, GLOBAL const float* x, GLOBAL const Tap* taps,
                              Columns columns, Column column, int row, int count, int first_slice,
                              int stop_slice) {
    unsigned spoilt = 0;
    ROLLED for (int slice = first_slice; slice < stop_slice; slice++) {
        uint64 wild = 0;
        ROLLED for (int k = 0; k < min(SLICE, depth - slice * SLICE); k++)
            if (!isfinite(FEATURE(column, slice * SLICE + k))) wild |= (uint64)1 << LINE_FOR(k);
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

// W x, for `count` columns of x.
//
// A group copies a slice of x to shared memory, where a line holds one feature of WIDTH columns.
// A non-zero is then one 128-bit load and four multiply-adds for each lane, and those loads are the
// limit. Element t of a lane's Quad is column t * WARP + LANE. A convolution's groups of channels
// each have `rows` rows. Each of `splits` parts of the depth gives `count` positions of its own.
BOUNDED_KERNEL(2) sliced_product(WEIGHT_BUFFERS, int rows, int rows_per_warp, int splits,
                                 COLUMN_PARAMETERS, FINISH_PARAMETERS) {
    WEIGHT_INPUTS;
    COLUMN_INPUTS;
    SHARED Quad tile[(SLICE + 1) * PITCH];
    SHARED Column strip[WIDTH];
    SHARED int saw_wild;

    // Consecutive groups read the same columns of x, which so stay in the cache.
    int tallest = WARPS * rows_per_warp;
    int down = DIVIDE_UP(rows, tallest), across = DIVIDE_UP(count, WIDTH);
    int left = GROUP / down % across * WIDTH, split = GROUP / down / across % splits;
    int channel_group = GROUP / down / across / splits;
    int height = min(tallest, rows - GROUP % down * tallest);
    int top = channel_group * rows + GROUP % down * tallest;
    int own = THREAD / WARP * rows_per_warp, own_rows = min(rows_per_warp, height - own);
    int row = top + (own_rows > 0 ? own : 0);
    int share = DIVIDE_UP(DIVIDE_UP(depth, SLICE), splits), first_slice = split * share;
    int stop_slice = min(first_slice + share, DIVIDE_UP(depth, SLICE));
    x += channel_group * columns.group_stride;

    // Past the last column, the last is repeated.
    if (THREAD < WIDTH) strip[THREAD] = column_at(min(left + THREAD, count - 1), columns);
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
        if (k < depth) four = *(GLOBAL const Quad*)(x + strip[t * WARP + PART_LANE(block * 4)] + k); \
        FOR(j, 4) part[block * 4 + j].at[t] = four.at[j];                                   \
    }
#else
#define PART_FEATURE(n) ((n) * WARPS + THREAD / WARP)
#define PART_LANE(n) LANE
#define FETCH(slice)                                                                        \
    FOR(n, SLICE / WARPS) FOR(t, 4) {                                                       \
        int k = (slice) * SLICE + PART_FEATURE(n);                                          \
        part[n].at[t] = k < depth ? FEATURE(strip[t * WARP + LANE], k) : 0;                 \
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
        FOR(i, ROWS) for (bool more = i < own_rows; more;) {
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

    // Results leave through shared memory, so that stores are coalesced whichever way y lies. The
    // sums take turns as element 0, so that the loop is rolled and the epilogue is there once.
    LOCAL float* stage = (LOCAL float*)tile;
    bool along_rows = walk.steps[0] == 1;
    ROLLED for (int first = 0; first < WIDTH; first += WARP) {
        unsigned spoilt = 0;
        if (saw_wild)
            spoilt = spoilt_rows(triples, starts, all_rows, depth, x, taps, columns,
                                 strip[first + LANE], row, own_rows, first_slice, stop_slice);
        FOR(i, ROWS) {
            if (i < own_rows)
                stage[LANE * STAGE_PITCH + own + i] = spoilt >> i & 1 ? NAN : total[i].at[0];
            FOR(t, 3) total[i].at[t] = total[i].at[t + 1];
        }
        BARRIER();
        ROLLED for (int item = THREAD; item < WARP * height; item += GROUP_SIZE) {
            int i = along_rows ? item % height : item / WARP;
            int lane = along_rows ? item / height : item % WARP, position = left + first + lane;
            if (position < count)
                FINISH(stage[lane * STAGE_PITCH + i], split * count + position, top + i);
        }
        BARRIER();
    }
}

// The same product for a few columns. A group takes WARPS rows of one, and WARP threads share the
// slices of each row.
KERNEL sliced_vector_product(WEIGHT_BUFFERS, int rows, COLUMN_PARAMETERS, FINISH_PARAMETERS) {
    WEIGHT_INPUTS;
    COLUMN_INPUTS;
    SHARED float totals[GROUP_SIZE];
    SHARED int saw_wild;
    int down = DIVIDE_UP(rows, WARPS), position = GROUP % count, slices = DIVIDE_UP(depth, SLICE);
    int channel_group = GROUP / count / down, own = GROUP / count % down * WARPS + THREAD % WARPS;
    int row = channel_group * rows + own;
    x += channel_group * columns.group_stride;
    Column column = column_at(position, columns);
    if (THREAD == 0) saw_wild = 0;
    BARRIER();

    float probe = 0, total = 0;
    for (int k = THREAD; k < depth; k += GROUP_SIZE) probe += 0.0f * FEATURE(column, k);
    for (int slice = THREAD / WARPS; own < rows && slice < slices; slice += WARP) {
        GLOBAL const int* run = starts + slice * all_rows + row;
        for (int index = run[0], stop = run[1]; index < stop; index++) {
            Triple triple = triples[index];
            FOR(j, 3) {
                int line = LINE_OF(triple, j);
                if (line < SLICE)
                    total += triple.weights[j] * FEATURE(column, slice * SLICE + FEATURE_IN(line));
            }
        }
    }
    totals[THREAD] = total;
    if (probe != 0) saw_wild = 1;
    BARRIER();

    if (THREAD >= WARPS || own >= rows) return;
    for (int other = 1; other < WARP; other++) total += totals[other * WARPS + THREAD];
    if (saw_wild
        && spoilt_rows(triples, starts, all_rows, depth, x, taps, columns, column, row, 1, 0, slices))
        total = NAN;
    FINISH(total, position, row);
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
