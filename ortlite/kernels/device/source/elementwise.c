// The host appends one UNARY or BINARY line for each operator.

// x is the operand; alpha and beta are the operator's parameters.
#define UNARY(name, expression)                                                        \
    KERNEL name(BUFFER(source), BUFFER(result), int count, float alpha, float beta) {  \
        INPUT(float, source);                                                          \
        OUTPUT(float, result);                                                         \
        if (GLOBAL_THREAD >= count) return;                                            \
        float x = source[GLOBAL_THREAD];                                               \
        result[GLOBAL_THREAD] = expression;                                            \
    }

// x and y are the operands. A stride of 0 broadcasts an axis.
#define BINARY(name, expression)                                                       \
    KERNEL name(BUFFER(left), BUFFER(right), BUFFER(result), int count, Axes sizes,    \
                Axes left_strides, Axes right_strides) {                               \
        INPUT(float, left);                                                            \
        INPUT(float, right);                                                           \
        OUTPUT(float, result);                                                         \
        if (GLOBAL_THREAD >= count) return;                                            \
        float x = left[locate(GLOBAL_THREAD, sizes, left_strides)];                    \
        float y = right[locate(GLOBAL_THREAD, sizes, right_strides)];                  \
        result[GLOBAL_THREAD] = expression;                                            \
    }

// Unlike fmax and fmin, these let a NaN in `x` through.
FUNCTION float at_least(float x, float low) { return x < low ? low : x; }
FUNCTION float at_most(float x, float high) { return x > high ? high : x; }

FUNCTION float sigmoid(float x) { return 1.0f / (1.0f + exp(-x)); }
FUNCTION float softplus(float x) { return at_least(x, 0.0f) + log1p(exp(-fabs(x))); }
FUNCTION float hard_sigmoid(float x, float alpha, float beta) {
    return at_most(at_least(alpha * x + beta, 0.0f), 1.0f);
}
