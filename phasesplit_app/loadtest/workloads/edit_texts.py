"""The material of the copy-and-edit workload: templates of code and prose, and words to fill them.

A `$name` in a template is replaced by one of the values of that name in the words beside it.
"""

# fmt: off
CODE_WORDS = {
    "item": (
        "order", "invoice", "ticket", "parcel", "sensor", "account", "booking", "device", "report",
        "payment", "vehicle", "lesson", "message", "product", "station", "member", "review", "task",
    ),
    "field": (
        "price", "weight", "score", "length", "balance", "height", "volume", "duration", "rating",
        "distance", "size", "cost",
    ),
    "group": ("region", "owner", "status", "category", "team", "country", "channel", "vendor"),
    "small": ("2", "3", "4", "5", "6", "8"),
    "large": ("40", "64", "100", "120", "250", "365", "500", "900"),
}

IMPORTS = "import csv\nimport json\nimport time"

FUNCTIONS = (
    '''def total_$field(${item}s):
    """Add up the $field of every $item that is still active."""
    total = 0
    for $item in ${item}s:
        if $item.is_active:
            total += $item.$field
    return total''',
    '''def group_by_$group(${item}s):
    groups = {}
    for entry in ${item}s:
        key = entry.$group.strip().lower()
        groups.setdefault(key, []).append(entry)
    return groups''',
    '''def load_${item}s(path, limit=$large):
    """Read one JSON record from each line of a file."""
    records = []
    with open(path, encoding="utf-8") as stream:
        for line in stream:
            if len(records) >= limit:
                break
            records.append(json.loads(line))
    return records''',
    '''def fetch_$item(client, ${item}_id, attempts=$small):
    delay = 0.5
    for attempt in range(attempts):
        try:
            return client.get(f"/${item}s/{${item}_id}")
        except TimeoutError:
            time.sleep(delay)
            delay *= 2
    raise RuntimeError("the service did not answer")''',
    '''def check_$field(value):
    if not isinstance(value, (int, float)):
        raise TypeError("$field must be a number")
    if value < 0 or value > $large:
        raise ValueError("$field is out of range")
    return float(value)''',
    '''def median_$field(rows):
    values = sorted(row["$field"] for row in rows)
    if not values:
        return None
    middle = len(values) // 2
    if len(values) % 2 == 1:
        return values[middle]
    return (values[middle - 1] + values[middle]) / 2''',
    '''def split_into_pages(${item}s, page_size=$large):
    """Yield consecutive slices, of which the last may be short."""
    start = 0
    while start < len(${item}s):
        yield ${item}s[start:start + page_size]
        start += page_size''',
    '''def save_$item(connection, $item):
    cursor = connection.cursor()
    cursor.execute(
        "INSERT INTO ${item}s (name, $group, $field) VALUES (?, ?, ?)",
        ($item.name, $item.$group, $item.$field),
    )
    connection.commit()
    return cursor.lastrowid''',
    '''def remove_duplicates(candidates):
    # Keep the first $item that has each name.
    seen = set()
    unique = []
    for candidate in candidates:
        if candidate.name not in seen:
            seen.add(candidate.name)
            unique.append(candidate)
    return unique''',
    '''def describe_$item($item):
    parts = [$item.name.title()]
    if $item.$group:
        parts.append("in " + $item.$group)
    parts.append("with a $field of %.${small}f" % $item.$field)
    return " ".join(parts)''',
    '''def moving_average(samples, window=$small):
    """Smooth a series of $field readings."""
    averages = []
    for end in range(window, len(samples) + 1):
        recent = samples[end - window:end]
        averages.append(sum(recent) / window)
    return averages''',
    '''def is_expired($item, now=None):
    now = now or datetime.now()
    age = now - $item.created_at
    if $item.is_pinned:
        return False
    return age > timedelta(days=$large)''',
    '''def export_to_csv(${item}s, filename):
    with open(filename, "w", newline="") as output:
        writer = csv.writer(output)
        writer.writerow(["id", "$group", "$field"])
        for each in ${item}s:
            writer.writerow([each.id, each.$group, each.$field])
    logger.info("wrote %d rows to %s", len(${item}s), filename)''',
    '''def find_position(sorted_${field}s, wanted):
    low, high = 0, len(sorted_${field}s)
    while low < high:
        guess = (low + high) // 2
        if sorted_${field}s[guess] < wanted:
            low = guess + 1
        else:
            high = guess
    return low''',
    '''def parse_arguments():
    parser = argparse.ArgumentParser(description="List ${item}s by $group")
    parser.add_argument("source", help="the folder to search")
    parser.add_argument("--min-$field", type=int, default=$small)
    parser.add_argument("--verbose", action="store_true")
    return parser.parse_args()''',
    '''def merge_settings(defaults, overrides):
    """Combine the settings of two ${item}s, including nested ones."""
    merged = dict(defaults)
    for name, setting in overrides.items():
        if isinstance(setting, dict) and name in merged:
            merged[name] = merge_settings(merged[name], setting)
        else:
            merged[name] = setting
    return merged''',
)

PROSE_WORDS = {
    "place": (
        "library", "museum", "theatre", "school", "station", "market", "clinic", "gallery", "hotel",
        "factory", "stadium", "college", "bakery", "workshop",
    ),
    "team": ("committee", "council", "board", "contractor", "manager", "architect", "inspector"),
    "room": ("kitchen", "entrance", "basement", "courtyard", "main hall", "office", "storeroom"),
    "day": ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"),
    "month": ("January", "March", "April", "June", "August", "September", "October", "November"),
    "small": ("two", "three", "four", "five", "six", "eight"),
    "large": ("twenty", "thirty", "forty", "fifty", "sixty", "ninety"),
}

OPENINGS = (
    "The $place will close for repairs on the first $day of $month.",
    "Work on the old $place began in $month, after $small years of planning.",
    "This notice explains the changes that are coming to the $place in $month.",
    "On $day evening, about $large people met to discuss the future of the $place.",
    "The $team has published a report on the condition of the $place.",
)

SENTENCES = (
    "A survey found that water had been leaking into the $room for at least $small winters.",
    "Most of the roof is sound, but some $large tiles have cracked and must be replaced.",
    "Visitors should use the side door while the floor of the $room is being laid.",
    "According to the $team, the project is still within its budget.",
    "Deliveries will arrive early each $day, so that the street stays clear during the day.",
    "Several neighbours have asked whether the noisy work could wait until after nine.",
    "New windows are expected to cut the heating bill by nearly $large percent.",
    "Nobody knows exactly when the $place was built, because the original drawings were lost.",
    "Volunteers spent $small weekends packing the furniture and labelling every box.",
    "If the weather stays dry, the scaffolding can come down before the end of $month.",
    "An electrician has tested the wiring and recommends a separate circuit for the $room.",
    "Parking is limited to $small spaces, which are reserved for people who cannot walk far.",
    "During the work, letters and parcels can be collected from the shop across the road.",
    "One surprise was a painted ceiling, hidden for $large years behind a layer of plaster.",
    "Staff will be trained to use the new alarm system in the week before the $place reopens.",
    "Local businesses have promised to pay for benches, lamps and a bicycle rack.",
    "It took the $team $small attempts to find bricks of the right colour.",
    "Children from the area have drawn pictures, and these now cover the temporary fence.",
    "Any money that is left over will go towards a ramp and a wider lift.",
    "Questions may be sent in writing, and will be answered within $small working days.",
    "Because timber has become more expensive, the shelves will be repaired and used again.",
    "Opening hours will stay the same, except on $day, when the doors shut at noon.",
    "Photographs of each stage are being kept for an exhibition next $month.",
    "The oak tree behind the $room is protected, so no digging is allowed near its roots.",
    "Some residents would have preferred a new building, though they accept the decision.",
    "Rain collected from the gutters will be stored in a tank and used for the garden.",
    "Buses will stop $large metres further north until the pavement has been restored.",
    "Last year the $place had more visitors than at any time in its history.",
    "Before anything is painted, the walls need about $small weeks to dry out.",
    "We are grateful to everyone who has been patient with the dust and the delays.",
    "Fire drills will continue as usual, with a meeting point beside the fountain.",
    "A second phase, which covers the $room, depends on a grant that has not been approved.",
    "Old pipes are being removed by hand to avoid damaging the stone around them.",
    "Those who have booked a room for $month will be offered another date or a refund.",
    "At its next meeting, the $team will choose between $small designs for the sign.",
    "Even the clock, silent for a generation, is being cleaned and given new hands.",
)
# fmt: on
