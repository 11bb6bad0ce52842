// Items in groups of any sizes, given by running totals: experts' tokens, or requests' queries.
#pragma once

#include "search.h"
#include "vectors.h"

namespace glass {

// Groups -1 and `count` are the items before the first and after the last. Totals are clamped, so
// bad ones give wrong groups, but never an item out of range.
struct Groups {
  GLOBAL const void* array;
  Indices totals;
  int count, items, rows_per_item;
  // Where there are no totals, every group has this many items.
  int size;

  FUNC int start(int group) const THREAD {
    const int own = smaller(larger(group, 0), count);
    const int given = totals.words ? totals.at(array, own).low : own * size;
    return group < 0 ? 0 : group > own ? items : smaller(larger(given, 0), items);
  }

  FUNC bool has(int group) const THREAD { return 0 <= group && group < count; }

  // A group's rows are cut into strips. One spare for each gives every strip a number without
  // another running sum; there are items * rows_per_item / height + count + 2.
  FUNC int first_strip(int group, int height) const THREAD {
    return unsigned(start(group) * rows_per_item) / height + group + 1;
  }

  struct Starts {
    THREAD const Groups& groups;
    FUNC int at(int group) const THREAD { return groups.start(group); }
  };

  struct FirstStrips {
    THREAD const Groups& groups;
    int height;
    FUNC int at(int group) const THREAD { return groups.first_strip(group, height); }
  };

  FUNC int of_item(int item) const THREAD {
    return last_at_most(Starts{*this}, {-1, count + 1}, item);
  }

  FUNC int of_strip(int strip, int height) const THREAD {
    return last_at_most(FirstStrips{*this, height}, {-1, count + 1}, strip);
  }

  // From the strip's first row to the group's end, counted within the group. It may be empty.
  FUNC Span rows(int strip, int group, int height) const THREAD {
    return {(strip - first_strip(group, height)) * height,
            larger(start(group + 1) - start(group), 0) * rows_per_item};
  }
};

}  // namespace glass
