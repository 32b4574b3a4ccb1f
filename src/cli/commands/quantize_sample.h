#pragma once

#include <string_view>

namespace lockstep {

// What `lockstep quantize` scores unless it is given a file: prose, talk, code, data and three other languages, written
// for this purpose. Changing it changes every reported loss.
inline constexpr std::string_view kQuantizeSample =
    R"sample(The canal reaches the town from the north, through a flight of five locks. A boat that arrives at the top waits while the first chamber fills, and the gates open only when the water on both sides stands at the same level. The whole descent takes about an hour. In a dry summer the keeper asks boats to go down in pairs, because every passage draws the same amount of water from the reservoir whether the chamber is full of boats or nearly empty.

Bread rises because yeast feeds on the sugars in flour and gives off carbon dioxide. Kneading links the proteins into a stretchy net that traps the gas. A warm room speeds the process up, while a night in the refrigerator slows it down and improves the flavour. If the loaf comes out flat and dense, the most likely causes are old yeast, too little time, or water that was hot enough to kill it.

"Did you lock the back door?" she asked, when they had been driving for twenty minutes.
"I thought you did."
"I was putting the bags in the car."
He said nothing for a while, and then he began to look for a place to turn around. It had started to rain, and neither of them mentioned the ferry, which would leave at noon with or without them.

Question: A tank holds 1,200 litres. One pipe fills it at 40 litres a minute, and a leak drains 10 litres a minute. How long does it take to fill from empty?
Answer: The tank gains 40 - 10 = 30 litres a minute, so it takes 1,200 / 30 = 40 minutes.

The seasons are caused by the tilt of the Earth's axis, not by its distance from the Sun. When the northern hemisphere leans towards the Sun, the days there are longer and the light strikes the ground more steeply. Six months later the same is true of the south, which is why December is a summer month in Australia.

def merge_intervals(intervals):
    """Return the sorted intervals, with any that overlap joined."""
    merged = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged

static int count_words(const char *text) {
    int words = 0;
    for (int inside = 0; *text != '\0'; text++) {
        if (!isspace((unsigned char)*text) && !inside) words++;
        inside = !isspace((unsigned char)*text);
    }
    return words;
}

SELECT customer_id, SUM(total) AS spent
FROM orders
WHERE status = 'paid' AND created_at >= '2024-01-01'
GROUP BY customer_id
ORDER BY spent DESC
LIMIT 10;

{"name": "get_forecast", "arguments": {"city": "Lisbon", "days": 3, "units": "celsius"}}

## Restoring a backup

1. Stop the service, so that nothing writes to the database.
2. Copy the newest archive to the server and check its size.
3. Unpack it into an empty folder, and start the service again.

If the log shows a permission error, make sure that the files belong to the user who runs the service.

Le marché ouvre à sept heures, et les meilleurs fruits sont vendus avant midi. Der Zug nach Hamburg hat heute zehn Minuten Verspätung, weil die Strecke repariert wird. 今天早上下了一场大雨，所以我们决定留在家里看书。
)sample";

}  // namespace lockstep
