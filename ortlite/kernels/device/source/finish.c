// How a kernel stores a result: through the host's FORMULA of it and of further operands. If it
// `is_bare`, it stores the sum itself, and `apply` does the rest.

#define FINISH_PARAMETERS BUFFER(y), Walk walk, int is_bare FORMULA_PARAMETERS
#define FINISH(sum, position, feature)                                     \
    do {                                                                   \
        Place place = place_of(position, feature, walk);                   \
        ELEMENT value = sum;                                               \
        AS(ELEMENT, y)[place.at[0]] = is_bare ? value : FORMULA(value, place); \
    } while (0)

// The formula alone. Its first operand is the sum of `parts` arrays, which are added in a fixed
// order, so that a result does not depend on timing.
KERNEL apply(BUFFER(x), int parts, int part_size, int count, FINISH_PARAMETERS) {
    INPUT(ELEMENT, x);
    if (GLOBAL_THREAD >= count) return;
    Place place = place_of(GLOBAL_THREAD, 0, walk);
    ELEMENT value = x[place.at[1]];
    ROLLED for (int part = 1; part < parts; part++) value += x[part * part_size + place.at[1]];
    AS(ELEMENT, y)[place.at[0]] = FORMULA(value, place);
}
