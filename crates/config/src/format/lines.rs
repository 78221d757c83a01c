//! The formats that have one setting on each line.

use std::collections::HashMap;

use super::{Cause, Edit, Format, InvalidSetting, Result, Settings, is_unprintable, redis};

/// A logical line: a line of the file together with its continuation lines.
struct Line<'a> {
    raw: &'a str,
    in_section: bool,
    /// The key and the value. `None` for comments, headers and the lines of other sections.
    setting: Option<(String, String)>,
}

pub fn check(format: &Format, key: &str, value: &str) -> Result<(), InvalidSetting> {
    let is_properties = matches!(format, Format::Properties | Format::PropsPlus);
    if key.contains(|c: char| c.is_whitespace() || "=:#;![]\"'`\\".contains(c)) {
        Err(InvalidSetting::LineName)
    } else if *format == Format::Dotenv && !key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        Err(InvalidSetting::DotenvName)
    } else if is_properties && ["include", "include_dir", "include_if_exists"].contains(&&*key.to_ascii_lowercase()) {
        Err(InvalidSetting::Include)
    } else if value.ends_with('\\') {
        Err(InvalidSetting::TrailingBackslash)
    } else if value.starts_with(['"', '\'']) && scan(value).1.is_some() || value.starts_with('`') {
        Err(InvalidSetting::UnclosedQuote)
    } else if scan(value).0 != value {
        Err(InvalidSetting::Comment)
    } else if *format == Format::Dotenv && !is_shell_safe(value) {
        Err(InvalidSetting::ShellSyntax)
    } else {
        Ok(())
    }
}

/// Whether a shell takes the value literally. Scripts often read a dotenv file with `source`.
fn is_shell_safe(value: &str) -> bool {
    let inside = |mark| value.strip_prefix(mark).and_then(|rest| rest.strip_suffix(mark));
    match (inside('\''), inside('"')) {
        (Some(text), _) => !text.contains('\''),
        (_, Some(text)) => !text.contains(['"', '$', '`', '\\']),
        _ => !value.contains(|c: char| c.is_whitespace() || "\"'$`\\;&|<>()".contains(c)),
    }
}

/// Returns the value without its trailing comment, and the quote that the value leaves open, if any.
fn scan(value: &str) -> (&str, Option<char>) {
    scan_from(value, None)
}

fn scan_from(value: &str, mut quote: Option<char>) -> (&str, Option<char>) {
    let mut chars = value.char_indices();
    let mut after_space = true;
    while let Some((at, c)) = chars.next() {
        match (quote, c) {
            (None, '#') if after_space => return (value[..at].trim_end(), None),
            (None, '"' | '\'') => quote = Some(c),
            (_, '\\') => _ = chars.next(),
            (Some(mark), _) if mark == c => quote = None,
            _ => {}
        }
        after_space = c.is_whitespace();
    }
    (value, quote)
}

fn continues(line: &str) -> bool {
    line.trim_end_matches(['\r', '\n']).bytes().rev().take_while(|byte| *byte == b'\\').count() % 2 == 1
}

fn parse<'a>(format: &Format, file: &'a str) -> Result<Vec<Line<'a>>> {
    let wanted = if let Format::Ini { section } = format { Some(section.as_str()) } else { None };
    let mut lines = Vec::new();
    let mut rest = file;
    let mut in_section = wanted.is_none_or(str::is_empty);
    let mut physical = file.split_inclusive('\n');
    while let Some(first) = physical.next() {
        let mut length = first.len();
        let text = first.trim();
        if text.is_empty() || text.starts_with(['#', ';', '!']) {
            lines.push(Line { raw: first, in_section, setting: None });
            rest = &rest[length..];
            continue;
        }
        let mut next_line = || physical.next().inspect(|line| length += line.len());
        let setting = match format {
            Format::Ini { .. } if text.starts_with('[') => {
                in_section = text[1..].split(']').next().map(str::trim) == wanted;
                None
            }
            Format::Redis => {
                let (key, value) = redis::split(text);
                Some((key, value.to_owned()))
            }
            Format::Properties | Format::PropsPlus => {
                let mut text = text.to_owned();
                let mut is_continued = continues(first);
                while is_continued {
                    text.pop();
                    let next = next_line().unwrap_or_default();
                    text += next.trim();
                    is_continued = continues(next);
                }
                let (key, value) = text.split_at(text.find(['=', ':', ' ', '\t']).unwrap_or(text.len()));
                let value = value.trim_start();
                Some((key.to_owned(), scan(value.strip_prefix(['=', ':']).unwrap_or(value).trim()).0.to_owned()))
            }
            Format::Dotenv => {
                let text = text.strip_prefix("export ").unwrap_or(text);
                let (key, value) = text.split_once('=').unwrap_or((text, ""));
                let mut value = value.trim().to_owned();
                let mut open = scan(&value).1.filter(|_| value.starts_with(['"', '\'']));
                while open.is_some() {
                    let next = next_line().ok_or_else(|| Cause::UnclosedQuote(key.to_owned()))?;
                    open = scan_from(next, open).1;
                    value.extend(["\n", next.trim_end()]);
                }
                Some((key.trim().to_owned(), scan(&value).0.to_owned()))
            }
            _ => {
                let (key, value) = text.split_once('=').unwrap_or((text, ""));
                Some((scan(key.trim()).0.to_owned(), scan(value.trim()).0.to_owned()))
            }
        };
        lines.push(Line { raw: &rest[..length], in_section, setting: setting.filter(|_| in_section) });
        rest = &rest[length..];
    }
    Ok(lines)
}

pub fn read(format: &Format, file: &str) -> Result<Settings> {
    Ok(parse(format, file)?.into_iter().filter_map(|line| line.setting).collect())
}

pub fn edit(format: &Format, file: &str, edits: &[Edit], newline: &str) -> Result<String> {
    let is_redis = *format == Format::Redis;
    let normalize = |key: &str| if is_redis { key.to_ascii_lowercase() } else { key.to_owned() };
    let latest: HashMap<_, _> = edits.iter().enumerate().map(|(index, (key, _))| (normalize(key), index)).collect();
    let lines = parse(format, file)?;
    let edit_of = |line: &Line| {
        let (key, _) = line.setting.as_ref()?;
        if is_redis { redis::keys(line.raw).iter().find_map(|key| latest.get(key)) } else { latest.get(key) }.copied()
    };
    // A new value replaces the key's last line, which is the line that was in effect.
    let last_lines: HashMap<_, _> =
        lines.iter().enumerate().filter_map(|(at, line)| Some((edit_of(line)?, at))).collect();
    let format_line = |(key, setting): &Edit| match (format, setting.as_ref().map(|setting| setting.text.as_str())) {
        (_, None) => String::new(),
        (Format::Redis, Some("")) => format!("{key} \"\"{newline}"),
        (Format::Redis, Some(text)) => format!("{key} {text}{newline}"),
        (Format::Properties | Format::PropsPlus, Some(text)) => format!("{key} = {text}{newline}"),
        (_, Some(text)) => format!("{key}={text}{newline}"),
    };
    let is_new =
        |index: usize, key: &str| latest.get(&normalize(key)) == Some(&index) && !last_lines.contains_key(&index);
    let added: String = edits
        .iter()
        .enumerate()
        .filter(|(index, (key, _))| is_new(*index, key))
        .map(|(_, edit)| format_line(edit))
        .collect();

    let mut end = lines.iter().rposition(|line| line.in_section && !line.raw.trim().is_empty()).map_or(0, |at| at + 1);
    let mut header = String::new();
    match format {
        Format::Ini { section }
            if section.contains(|c| is_unprintable(c) || "[]".contains(c)) || section.trim() != section =>
        {
            return Err(Cause::InvalidSection(section.clone()));
        }
        Format::Ini { section } if end == 0 && !section.is_empty() => {
            end = lines.len();
            header = format!("[{section}]{newline}");
        }
        _ => {}
    }
    let rewrite = |range: std::ops::Range<usize>| -> String {
        let rewritten = lines[range.clone()].iter().zip(range).map(|(line, at)| match edit_of(line) {
            None => line.raw.to_owned(),
            Some(index) if last_lines.get(&index) != Some(&at) || edits[index].1.is_none() => String::new(),
            Some(index) if *format == Format::Dotenv && line.raw.trim_start().starts_with("export ") => {
                format!("export {}", format_line(&edits[index]))
            }
            Some(index) => format_line(&edits[index]),
        });
        rewritten.collect()
    };
    let mut edited = rewrite(0..end);
    if !added.is_empty() {
        if !edited.is_empty() && !edited.ends_with('\n') {
            edited += newline;
        }
        // A backslash at the end of the file would swallow the first new line.
        if edited.lines().next_back().is_some_and(continues) {
            edited += newline;
        }
        edited.extend([header, added]);
    }
    Ok(edited + &rewrite(end..lines.len()))
}
