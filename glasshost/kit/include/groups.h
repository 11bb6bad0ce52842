// Items in groups of any sizes, given by prefix sums: experts' tokens, or requests' queries.
#pragma once

#include "search.h"
#include "vectors.h"

namespace glass {

struct Group {
  int index;
  Span items;
  // Whether a total that it depends on is out of range or out of order.
  bool is_bad;
};

// Groups -1 and `count` are the items before the first and after the last.
struct Groups {
  GLOBAL const void* array;
  Indices totals;
  int count, items, rows_per_item;

  FUNC Index total(int group) const THREAD { return totals.at(array, group); }

  // For a group that is known not to be bad.
  FUNC int start(int group) const THREAD {
    const int given = total(smaller(larger(group, 0), count)).low;
    return group < 0 ? 0 : group > count ? items : given;
  }

  FUNC bool has(int group) const THREAD { return 0 <= group && group < count; }

  // A group's rows are cut into M tiles. Allowing one spare tile for each group numbers them all
  // without another prefix sum. There are items * rows_per_item / height + count + 2 numbers.
  FUNC int first_m_tile(int group, int first_item, int height) const THREAD {
    return unsigned(first_item * rows_per_item) / height + group + 1;
  }

  // From the M tile's first row to the group's end, counted through all groups. It may be empty.
  FUNC Span rows(int m_tile, Group group, int height) const THREAD {
    const int own = m_tile - first_m_tile(group.index, group.items.first, height);
    return {group.items.first * rows_per_item + own * height, group.items.end * rows_per_item};
  }

  FUNC Group of_item(int item) const THREAD { return find<false>(item, 1); }
  FUNC Group of_m_tile(int m_tile, int height) const THREAD { return find<true>(m_tile, height); }

  // The search of search.h, but each total is clamped between the totals read before it. Every
  // search reads them in the same order, so even invalid totals give each item exactly one group.
  template <bool kOfTile>
  FUNC Group find(int wanted, int height) const THREAD {
    Span among{-1, count + 1};
    Group found{-1, {0, items}, false};
    UNROLL_BY(1)
    while (among.end - among.first > 1) {
      const Probes probes(among);
      Index given[Probes::kCount];
      UNROLL
      for (int i = 0; i < Probes::kCount; ++i) given[i] = total(probes.at(i));
      const int most = found.items.end;
      int item = found.items.first;
      UNROLL
      for (int i = 0; i < Probes::kCount; ++i) {
        const int place = probes.at(i);
        item = smaller(larger(given[i].low, item), most);
        found.is_bad |= (item != given[i].low) | (given[i].high != 0);
        if ((kOfTile ? first_m_tile(place, item, height) : item) <= wanted) {
          among.first = place;
          found.items.first = item;
        } else if (place < among.end) {
          among.end = place;
          found.items.end = item;
        }
      }
    }
    // Where two neighbours are out of order, either may be the wrong one.
    const int index = found.index = among.first;
    const int before = total(larger(index - 1, 0)).low,
              after = total(smaller(index + 2, count)).low;
    found.is_bad |=
        (index > 0 && before > found.items.first) | (index + 2 <= count && after < found.items.end);
    return found;
  }
};

}  // namespace glass
