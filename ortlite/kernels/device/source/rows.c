// Reductions along the rows of a matrix. A warp takes a row, and a warp past the last row takes
// an empty one, since every thread of a group must reach each reduction.

#define TAKE_ROW(rows, length)                                  \
    int row = GLOBAL_WARP, stop = row < rows ? length : 0;      \
    int start = row < rows ? row * length : 0
#define FOR_EACH(column) for (int column = LANE; column < stop; column += WARP)

KERNEL row_sum(BUFFER(x), BUFFER(y), int rows, int length, float divisor) {
    INPUT(float, x);
    OUTPUT(float, y);
    WARP_SCRATCH(scratch);
    TAKE_ROW(rows, length);
    float total = 0;
    FOR_EACH(column) total += x[start + column];
    WARP_REDUCE(total, SUM, scratch);
    if (LANE == 0 && row < rows) y[row] = total / divisor;
}

KERNEL softmax(BUFFER(x), BUFFER(y), int rows, int length, int logarithm) {
    INPUT(float, x);
    OUTPUT(float, y);
    WARP_SCRATCH(scratch);
    TAKE_ROW(rows, length);
    float largest = -INFINITY, peaks = 0, rest = 0;
    FOR_EACH(column) largest = fmax(largest, x[start + column]);
    WARP_REDUCE(largest, fmax, scratch);
    // The terms that are exactly 1 are kept apart, or a tiny rest would be lost to the logarithm.
    FOR_EACH(column) {
        float shifted = x[start + column] - largest;
        if (shifted == 0) peaks += 1; else rest += exp(shifted);
    }
    WARP_REDUCE(peaks, SUM, scratch);
    WARP_REDUCE(rest, SUM, scratch);
    float total = peaks + rest, log_total = log1p(peaks - 1 + rest);
    FOR_EACH(column) {
        float shifted = x[start + column] - largest;
        y[start + column] = logarithm ? shifted - log_total : exp(shifted) / total;
    }
}

// The variance is taken about the mean, in a second pass: E[x^2] - E[x]^2 cancels badly.
KERNEL layer_norm(BUFFER(x), BUFFER(scale), BUFFER(bias), BUFFER(y), int rows, int length,
                  int has_scale, int has_bias, float epsilon) {
    INPUT(float, x);
    INPUT(float, scale);
    INPUT(float, bias);
    OUTPUT(float, y);
    WARP_SCRATCH(scratch);
    TAKE_ROW(rows, length);
    float total = 0, squares = 0;
    FOR_EACH(column) total += x[start + column];
    WARP_REDUCE(total, SUM, scratch);
    float mean = total / length;
    FOR_EACH(column) squares += (x[start + column] - mean) * (x[start + column] - mean);
    WARP_REDUCE(squares, SUM, scratch);
    float inverse_deviation = rsqrt(squares / length + epsilon);
    FOR_EACH(column) {
        float value = (x[start + column] - mean) * inverse_deviation;
        if (has_scale) value *= scale[column];
        y[start + column] = has_bias ? value + bias[column] : value;
    }
}
