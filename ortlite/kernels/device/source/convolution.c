// Convolutions with a dense weight, which is a contiguous matrix with a row for each output channel.
// A group of channels has `rows` of them.

KERNEL dense_convolution(BUFFER(weight), int rows, int depth, COLUMN_PARAMETERS, FINISH_PARAMETERS) {
    INPUT(ELEMENT, weight);
    COLUMN_INPUTS;
    SHARED Quad left[DEPTH * PITCH];
    SHARED Quad right[DEPTH * PITCH];
    int across = DIVIDE_UP(count, TILE), down = DIVIDE_UP(rows, TILE);
    int first_position = GROUP % across * TILE, first_row = GROUP / across % down * TILE;
    int channel_group = GROUP / across / down, first_channel = channel_group * rows + first_row;
    weight += first_channel * depth;
    x += channel_group * columns.group_stride;
    // A thread gathers for one position throughout. Past the last, it repeats the last.
    int line = THREAD % TILE;
    Column column = column_at(min(first_position + line, count - 1), columns);

    Quad total[4];
    FOR_4X4(i, j) total[i].at[j] = 0;
    for (int k = 0; k < depth; k += DEPTH) {
        load_slice(left, weight + k, rows - first_row, depth - k, depth, 1);
        FOR(load, LOADS) {
            int tap = (load * GROUP_SIZE + THREAD) / TILE;
            right[tap * PITCH + line / 4].at[line % 4] =
                k + tap < depth ? FEATURE(column, k + tap) : 0;
        }
        BARRIER();
        multiply_slices(total, left, right);
        BARRIER();
    }
    FOR_SUMS(n, total) {
        int row = TILE_ROW(n / 4), position = first_position + TILE_COLUMN(n % 4);
        if (first_row + row < rows && position < count)
            FINISH(total[0].at[0], position, first_channel + row);
    }
}

// For so few rows that a tile would be mostly empty, as in a depthwise layer: a thread a result.
KERNEL thin_convolution(BUFFER(weight), int channels, int rows, int depth, COLUMN_PARAMETERS,
                        FINISH_PARAMETERS) {
    INPUT(ELEMENT, weight);
    COLUMN_INPUTS;
    int position = GLOBAL_THREAD % count, channel = GLOBAL_THREAD / count;
    if (channel >= channels) return;
    x += channel / rows * columns.group_stride;
    Column column = column_at(position, columns);
    ELEMENT total = 0;
    for (int k = 0; k < depth; k++) total += weight[channel * depth + k] * FEATURE(column, k);
    FINISH(total, position, channel);
}
