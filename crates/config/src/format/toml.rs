//! TOML, edited in place.

use toml_edit::{DocumentMut, Item, Table, TableLike, Value};

use super::{Cause, Edit, InvalidSetting, Result, Scalar, Setting, Settings, descend, join};

fn parse(file: &str) -> Result<DocumentMut> {
    file.parse().map_err(|error: toml_edit::TomlError| {
        let line = 1 + file.bytes().take(error.span().map_or(0, |span| span.start)).filter(|b| *b == b'\n').count();
        Cause::Syntax { format: "TOML", message: format!("line {line}: {}", error.message()) }
    })
}

pub fn read(file: &str) -> Result<Settings> {
    let mut settings = Settings::new();
    flatten(parse(file)?.as_table(), "", &mut settings).map(|()| settings)
}

fn flatten(table: &dyn TableLike, parent: &str, settings: &mut Settings) -> Result<()> {
    for (name, item) in table.iter() {
        let key = join(parent, name)?;
        match (item.as_table_like(), item.as_value()) {
            (Some(table), _) => flatten(table, &key, settings)?,
            (_, None | Some(Value::Array(_))) => {}
            (_, Some(Value::String(text))) => _ = settings.insert(key, text.value().clone()),
            (_, Some(other)) => _ = settings.insert(key, other.clone().decorated("", "").to_string()),
        }
    }
    Ok(())
}

pub fn edit(file: &str, edits: &[Edit], newline: &str) -> Result<String> {
    let mut document = parse(file)?;
    for (key, setting) in edits {
        apply(document.as_table_mut(), key, key, setting.as_ref())?;
    }
    let edited = document.to_string();
    Ok(if newline == "\n" { edited } else { edited.replace("\r\n", "\n").replace('\n', newline) })
}

fn apply(table: &mut dyn TableLike, key: &str, path: &str, setting: Option<&Setting>) -> Result<()> {
    let (name, rest) = descend(path, |name| table.contains_key(name));
    if setting.is_some() && !table.contains_key(name) {
        let mut group = Table::new();
        group.set_implicit(true);
        table.insert(name, if rest.is_some() { Item::Table(group) } else { toml_edit::value("") });
    }
    let Some(item) = table.get_mut(name) else { return Ok(()) };
    match (rest, setting) {
        (Some(rest), _) => match item.as_table_like_mut() {
            Some(inner) => apply(inner, key, rest, setting)?,
            None if setting.is_some() => return Err(Cause::ParentNotGroup(key.to_owned())),
            None => {}
        },
        (None, _) if item.is_table_like() || item.is_array_of_tables() => return Err(Cause::NotScalar(key.to_owned())),
        (None, None) => _ = table.remove(name),
        (None, Some(setting)) => {
            let old =
                item.as_value_mut().filter(|old| !old.is_array()).ok_or_else(|| Cause::NotScalar(key.to_owned()))?;
            let mut new: Value = match &setting.typed {
                Scalar::Text(text) => text.into(),
                Scalar::Bool(flag) => (*flag).into(),
                Scalar::Number(number) => {
                    number.parse().map_err(|_| InvalidSetting::TomlIntegerOverflow.for_key(key))?
                }
            };
            *new.decor_mut() = old.decor().clone();
            *old = new;
        }
    }
    Ok(())
}
