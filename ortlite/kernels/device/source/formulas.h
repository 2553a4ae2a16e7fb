// What generated formulas and reductions call.

// Unlike fmax and fmin, these let a NaN in `x` through.
FUNCTION float at_least(float x, float low) { return x < low ? low : x; }
FUNCTION float at_most(float x, float high) { return x > high ? high : x; }
FUNCTION float maximum(float a, float b) { return b != b ? b : at_least(a, b); }
FUNCTION float minimum(float a, float b) { return b != b ? b : at_most(a, b); }

#define SIGMOID(x) (1.0f / (1.0f + exp(-(x))))
#define SOFTPLUS(x) (at_least(x, 0.0f) + log1p(exp(-fabs(x))))
#define HARD_SIGMOID(x, alpha, beta) at_most(at_least((alpha) * (x) + (beta), 0.0f), 1.0f)
// Unlike a square root, a power drops the sign of -0 and -inf.
#define ROOT(x) sqrt((x) == -INFINITY || (x) == 0 ? fabs(x) : (x))

// A number and what rounding took from it, so that a sum's error does not grow with its length.
typedef struct { float high, low; } Pair;

FUNCTION Pair pair_of(float x) {
    Pair pair = {x, 0};
    return pair;
}

FUNCTION Pair pair_sum(Pair a, Pair b) {
    float rough = a.high + b.high, from_b = rough - a.high;
    float lost = (a.high - (rough - from_b)) + (b.high - from_b) + (a.low + b.low);
    Pair sum = {rough + lost, 0};
    sum.low = lost - (sum.high - rough);
    return isfinite(sum.high) ? sum : pair_of(rough);  // The correction would turn inf into NaN.
}

// It is exact if all the terms were equal.
FUNCTION Pair pair_mean(Pair sum, int count) {
    float divisor = count, rough = sum.high / divisor;
    float rest = fma(-rough, divisor, sum.high) + sum.low - rough * (count - (int)divisor);
    return isfinite(rough) ? pair_sum(pair_of(rough), pair_of(rest / divisor)) : pair_of(rough);
}

FUNCTION Pair pair_maximum(Pair a, Pair b) { return pair_of(maximum(a.high, b.high)); }
FUNCTION Pair pair_minimum(Pair a, Pair b) { return pair_of(minimum(a.high, b.high)); }
FUNCTION Pair pair_peak(Pair a, Pair b) { return pair_of(at_least(a.high, b.high)); }
