// SPDX-License-Identifier: GPL-2.0

//! Counts and sizes as people write them.

/// Parses a number such as `1000`, `0x40` or `1_000`.
pub fn parse(text: &str) -> Option<u64> {
    let text = text.trim();
    let hex = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"));
    let (digits, radix) = hex.map_or((text, 10), |digits| (digits, 16));
    digits.chars().next()?.to_digit(radix)?;
    digits
        .chars()
        .filter(|&c| c != '_')
        .try_fold(0u64, |value, c| {
            value
                .checked_mul(radix.into())?
                .checked_add(c.to_digit(radix)?.into())
        })
}

/// Parses a number of bytes, with an optional unit: `64k`, `64 KiB`, `1M` or `1MB`. Every unit is a
/// power of 1024.
pub fn parse_size(text: &str) -> Option<u64> {
    const UNITS: [(&str, u64); 7] = [
        ("kib", 1 << 10),
        ("kb", 1 << 10),
        ("k", 1 << 10),
        ("mib", 1 << 20),
        ("mb", 1 << 20),
        ("m", 1 << 20),
        ("b", 1),
    ];
    let text = text.trim();
    let scaled = |(unit, factor): (&str, u64)| {
        let (number, suffix) = text.split_at_checked(text.len().checked_sub(unit.len())?)?;
        parse(number)
            .filter(|_| suffix.eq_ignore_ascii_case(unit))?
            .checked_mul(factor)
    };
    parse(text).or_else(|| UNITS.into_iter().find_map(scaled))
}
