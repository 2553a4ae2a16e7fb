// An expression that reduces rows: a pass for each reduction, and one that stores the result.
// A position is a row. With a `spacing` of 1 neighbouring threads share a row, and otherwise
// they take neighbouring rows.

#define LOAD(n) AS(const float, x##n)[place.at[n + 1] + column * walk.steps[n + 1]]
#define STORE(value) AS(float, y)[place.at[0] + column * walk.steps[0]] = value

KERNEL reduce_rows(BUFFER(x0), BUFFER(y), Walk walk, int rows, int team, int spacing
                   PASS_PARAMETERS) {
    TEAM_SCRATCH;
    int member = THREAD / spacing % team;
    int row = GROUP * (GROUP_SIZE / team) + (spacing == 1 ? THREAD / team : THREAD % spacing);
    bool has_row = row < rows;
    Place place = place_of(min(row, rows - 1), 0, walk);
    PASSES
}
