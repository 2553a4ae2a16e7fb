// The transpose of a CSR matrix, as a counting sort of its entries by column.

// Counts each column's entries into counts[column + 1], and gives each entry a slot in its column.
KERNEL count_columns(BUFFER(indices), BUFFER(counts), BUFFER(slots), int entries) {
    INPUT(int, indices);
    OUTPUT(int, counts);
    OUTPUT(int, slots);
    int entry = GLOBAL_THREAD;
    if (entry < entries) slots[entry] = ATOMIC_ADD(counts + indices[entry] + 1, 1);
}

// Running totals, in place, by one group whose threads each take a stretch.
KERNEL accumulate(BUFFER(counts), int length) {
    OUTPUT(int, counts);
    SHARED int totals[GROUP_SIZE];
    int stretch = DIVIDE_UP(length, GROUP_SIZE);
    int first = min(THREAD * stretch, length), stop = min(first + stretch, length);
    int total = 0;
    for (int i = first; i < stop; i++) total += counts[i];
    totals[THREAD] = total;
    BARRIER();
    total = 0;
    for (int thread = 0; thread < THREAD; thread++) total += totals[thread];
    for (int i = first; i < stop; i++) counts[i] = total += counts[i];
}

// Lists the entries of each column, in the order of their slots, which is any order.
KERNEL list_entries(BUFFER(indices), BUFFER(slots), BUFFER(starts), BUFFER(listed), int entries) {
    INPUT(int, indices);
    INPUT(int, slots);
    INPUT(int, starts);
    OUTPUT(int, listed);
    int entry = GLOBAL_THREAD;
    if (entry < entries) listed[starts[indices[entry]] + slots[entry]] = entry;
}

// An entry's place in its column is the number of that column's entries that come before it.
KERNEL place_entries(BUFFER(values), BUFFER(indices), BUFFER(indptr), BUFFER(starts),
                     BUFFER(listed), BUFFER(new_values), BUFFER(new_indices), int rows,
                     int entries) {
    INPUT(ELEMENT, values);
    INPUT(int, indices);
    INPUT(int, indptr);
    INPUT(int, starts);
    INPUT(int, listed);
    OUTPUT(ELEMENT, new_values);
    OUTPUT(int, new_indices);
    if (GLOBAL_THREAD >= entries) return;
    int entry = listed[GLOBAL_THREAD];  // so that a warp reads one column's list together
    int first = starts[indices[entry]], stop = starts[indices[entry] + 1], place = first;
    for (int i = first; i < stop; i++) place += listed[i] < entry;

    int row = 0, above = rows;
    while (above - row > 1) {
        int middle = row + (above - row) / 2;
        if (indptr[middle] <= entry) row = middle; else above = middle;
    }
    new_values[place] = values[entry];
    new_indices[place] = row;
}
