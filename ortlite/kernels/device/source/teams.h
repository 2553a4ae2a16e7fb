// What the host's PASSES are made of. A team of threads takes a row, along which it reduces.
//
// The kernel declares `team`, its size, which is a power of two; `member`, this thread's number in
// it; `spacing`, how far apart its threads are; and `has_row`. Every thread must reach each REDUCE.

#define TEAM_SCRATCH SHARED Pair by_thread[GROUP_SIZE], by_part[GROUP_SIZE]
#define ALONG(length) for (int column = member; column < (has_row ? length : 0); column += team)

// Gives every member the same result.
#define REDUCE(value, combine)                                                          \
    {                                                                                   \
        int parts = min(team, team > 64 ? 16 : 4), leader = THREAD - member * spacing;  \
        by_thread[THREAD] = value;                                                      \
        BARRIER();                                                                      \
        ROLLED for (int other = member + parts; member < parts && other < team; other += parts) \
            value = combine(value, by_thread[leader + other * spacing]);                \
        by_part[THREAD] = value;                                                        \
        BARRIER();                                                                      \
        value = by_part[leader];                                                        \
        ROLLED for (int other = 1; other < parts; other++)                              \
            value = combine(value, by_part[leader + other * spacing]);                  \
    }
