// Where an element of a result lies, and the elements of its operands that go with it.
//
// An element has a position, which counts along all axes but one, and a feature along that one.
// The host defines PLACES. Place 0 is the result's, and place n + 1 is that of operand n.

typedef struct { Axes sizes, strides[PLACES]; int steps[PLACES]; } Walk;
typedef struct { int at[PLACES]; } Place;

FUNCTION Place place_of(int position, int feature, Walk walk) {
    Place place;
    FOR(n, PLACES) place.at[n] = feature * walk.steps[n];
    FOR(axis, MAX_RANK) {
        int size = walk.sizes.at[axis];
        bool is_last = position < size;
        int index = is_last ? position : position % size;
        FOR(n, PLACES) place.at[n] += index * walk.strides[n].at[axis];
        if (is_last) break;
        position /= size;
    }
    return place;
}
