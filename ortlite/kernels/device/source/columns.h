// The dense operand x of a product, as one column of features for each position of the result.
//
// If the host defines WINDOWS as 1, a column is the window of a convolution, which may reach into
// padding, and a table has each feature's place in it. Otherwise features are `depth_stride` apart.

#define SPACE 3  // spatial axes, slowest first. Unused ones have length 1.

typedef struct {
    Axes sizes, strides;  // of the positions; with windows, of the batch alone
    int depth_stride, group_stride;
    int outputs[SPACE], steps[SPACE], pads[SPACE], lengths[SPACE], spacings[SPACE];
} Columns;

typedef struct ALIGNED(16) { int channel, at[SPACE]; } Tap;

#define COLUMN_PARAMETERS BUFFER(x), BUFFER(taps), int count, Columns columns
#define COLUMN_INPUTS INPUT(ELEMENT, x); INPUT(Tap, taps)

#if WINDOWS

typedef struct ALIGNED(16) { int offset, at[SPACE]; } Column;

FUNCTION Column column_at(int position, Columns columns) {
    Column column;
    UNROLL for (int axis = SPACE - 1; axis >= 0; axis--) {
        column.at[axis] = position % columns.outputs[axis] * columns.steps[axis] - columns.pads[axis];
        position /= columns.outputs[axis];
    }
    column.offset = position * columns.strides.at[0];
    return column;
}

FUNCTION ELEMENT read_tap(GLOBAL const ELEMENT* x, Tap tap, Column column, Columns columns) {
    // Unsigned, so that one comparison tests both ends, and an offset that is not used may wrap.
    unsigned offset = column.offset + tap.channel * columns.depth_stride;
    bool inside = true;
    FOR(axis, SPACE) {
        unsigned at = column.at[axis] + tap.at[axis];
        inside &= at < (unsigned)columns.lengths[axis];
        offset += at * columns.spacings[axis];
    }
    return inside ? x[(int)offset] : 0;
}
#define FEATURE(column, k) read_tap(x, taps[k], column, columns)

#else

typedef int Column;
#define column_at(position, columns) locate(position, columns.sizes, columns.strides)
#define FEATURE(column, k) x[(column) + (k) * columns.depth_stride]

#endif
