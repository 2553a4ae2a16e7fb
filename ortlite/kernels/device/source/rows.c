// Reductions along the rows of a matrix. TEAM threads take a row: a warp, or the whole group. A team
// past the last row takes an empty one, since every thread of a group must reach each reduction.

#define TAKE_ROW(rows, length)                                                         \
    WARP_SCRATCH(scratch);                                                             \
    SHARED float by_warp[WARPS];                                                       \
    int row = GROUP * (GROUP_SIZE / TEAM) + THREAD / TEAM;                             \
    int stop = row < rows ? length : 0, start = row < rows ? row * length : 0
#define FOR_EACH(column) UNROLL_4 for (int column = THREAD % TEAM; column < stop; column += TEAM)

#if TEAM == WARP
#define REDUCE(value, combine) WARP_REDUCE(value, combine, scratch)
#else
#define REDUCE(value, combine)                                            \
    WARP_REDUCE(value, combine, scratch);                                 \
    if (LANE == 0) by_warp[THREAD / WARP] = value;                        \
    BARRIER();                                                            \
    value = by_warp[0];                                                   \
    FOR(warp, WARPS - 1) value = combine(value, by_warp[warp + 1]);       \
    BARRIER()
#endif

// Kahan's sum, whose error does not grow with the length. Its correction would turn inf into NaN.
#define SUM_OF(total, term)                                               \
    float total = 0, total##_excess = 0;                                  \
    FOR_EACH(column) {                                                    \
        float addend = (term) - total##_excess, next = total + addend;    \
        total##_excess = isfinite(next) ? (next - total) - addend : 0;    \
        total = next;                                                     \
    }                                                                     \
    REDUCE(total, SUM)

// The mean is `rough + fine`, which is exact if all values are equal.
#define MEAN_OF_ROW()                                                     \
    SUM_OF(total, x[start + column]);                                     \
    float rough = total / length;                                         \
    SUM_OF(rest, x[start + column] - rough);                              \
    float fine = isfinite(rest) ? rest / length : 0

KERNEL row_sum(BUFFER(x), BUFFER(y), int rows, int length) {
    INPUT(float, x);
    OUTPUT(float, y);
    TAKE_ROW(rows, length);
    SUM_OF(total, x[start + column]);
    if (THREAD % TEAM == 0 && row < rows) y[row] = total;
}

KERNEL row_mean(BUFFER(x), BUFFER(y), int rows, int length) {
    INPUT(float, x);
    OUTPUT(float, y);
    TAKE_ROW(rows, length);
    MEAN_OF_ROW();
    if (THREAD % TEAM == 0 && row < rows) y[row] = rough + fine;
}

KERNEL softmax(BUFFER(x), BUFFER(y), int rows, int length, int logarithm) {
    INPUT(float, x);
    OUTPUT(float, y);
    TAKE_ROW(rows, length);
    float largest = -INFINITY, peaks = 0;
    FOR_EACH(column) largest = fmax(largest, x[start + column]);
    REDUCE(largest, fmax);
    // The terms that are exactly 1 are kept apart, or a tiny rest would be lost to the logarithm.
#define SHIFTED (x[start + column] - largest)
    FOR_EACH(column) peaks += SHIFTED == 0;
    REDUCE(peaks, SUM);
    SUM_OF(rest, SHIFTED == 0 ? 0 : exp(SHIFTED));
    float total = peaks + rest, log_total = log1p(peaks - 1 + rest);
    FOR_EACH(column) y[start + column] = logarithm ? SHIFTED - log_total : exp(SHIFTED) / total;
}

// The variance is taken about the mean, in a pass of its own: E[x^2] - E[x]^2 cancels badly.
KERNEL layer_norm(BUFFER(x), BUFFER(y), int rows, int length, BUFFER(scale), BUFFER(bias),
                  int has_scale, int has_bias, float epsilon) {
    INPUT(float, x);
    INPUT(float, scale);
    INPUT(float, bias);
    OUTPUT(float, y);
    TAKE_ROW(rows, length);
    MEAN_OF_ROW();
#define CENTRED (x[start + column] - rough - fine)
    SUM_OF(squares, CENTRED * CENTRED);
    float inverse_deviation = rsqrt(squares / length + epsilon);
    FOR_EACH(column) {
        float value = CENTRED * inverse_deviation;
        if (has_scale) value *= scale[column];
        y[start + column] = has_bias ? value + bias[column] : value;
    }
}
