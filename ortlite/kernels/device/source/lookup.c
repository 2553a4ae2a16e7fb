// The rows of a table at strided indices, whose type is ELEMENT. The host has checked their range,
// but they are clamped too, in case the caller changed them since.
KERNEL look_up(BUFFER(table), int rows, int width, BUFFER(indices), Axes sizes, Axes strides,
               BUFFER(y), int count) {
    if (GLOBAL_THREAD >= count) return;
    int row = AS(const ELEMENT, indices)[locate(GLOBAL_THREAD / width, sizes, strides)];
    row = max(0, min(row < 0 ? row + rows : row, rows - 1));
    AS(float, y)[GLOBAL_THREAD] = AS(const float, table)[row * width + GLOBAL_THREAD % width];
}
