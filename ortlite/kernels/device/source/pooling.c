// MaxPool or, if the host defines AVERAGE as 1, AveragePool: a thread a result.

// Along each axis, an average counts the taps from `low` up to `high`.
typedef struct { int taps[SPACE], dilations[SPACE], low[SPACE], high[SPACE]; } Filter;

// How many of a window's taps lie before `edge`.
FUNCTION int taps_before(int edge, int start, int dilation, int taps) {
    return edge <= start ? 0 : min((edge - start - 1) / dilation + 1, taps);
}

KERNEL pool(Filter filter, int channels, COLUMN_PARAMETERS, FINISH_PARAMETERS) {
    INPUT(float, x);
    int position = GLOBAL_THREAD % count, channel = GLOBAL_THREAD / count;
    if (channel >= channels) return;
    Column window = column_at(position, columns);
    x += window.offset + channel * columns.depth_stride;

    int first[SPACE], stop[SPACE];
    float divisor = 1;
#define BEFORE(edge) taps_before(edge, window.at[axis], filter.dilations[axis], filter.taps[axis])
    FOR(axis, SPACE) {
        first[axis] = BEFORE(0);
        stop[axis] = BEFORE(columns.lengths[axis]);
        divisor *= max(BEFORE(filter.high[axis]) - BEFORE(filter.low[axis]), 1);
    }
#define OFFSET(axis, tap) ((window.at[axis] + tap * filter.dilations[axis]) * columns.spacings[axis])
    Pair total = pair_of(AVERAGE ? 0 : -INFINITY);
    for (int i = first[0]; i < stop[0]; i++)
        for (int j = first[1]; j < stop[1]; j++)
            for (int k = first[2]; k < stop[2]; k++) {
                Pair value = pair_of(x[OFFSET(0, i) + OFFSET(1, j) + OFFSET(2, k)]);
                total = AVERAGE ? pair_sum(total, value) : pair_maximum(total, value);
            }
    FINISH(AVERAGE ? total.high / divisor : total.high, position, channel);
}
