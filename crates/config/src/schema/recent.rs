//! The latest CUE schemas. Each reconcile of a Component needs them again, nearly always unchanged.

use std::{cell::RefCell, collections::VecDeque};

use super::Schema;
use crate::SchemaError;

/// A parsed schema is many times as large as its source, so few are kept.
const MAX_SCHEMAS: usize = 2;
const MAX_SCHEMA_BYTES: usize = 256 << 10;

struct Parsed {
    source: String,
    top_level_key: String,
    schema: Schema,
}

thread_local! {
    static SCHEMAS: RefCell<VecDeque<Parsed>> = RefCell::default();
}

/// Calls `parse` unless this thread has lately parsed the same CUE.
pub fn get_or_parse(
    source: &str,
    top_level_key: &str,
    parse: impl FnOnce() -> Result<Schema, SchemaError>,
) -> Result<Schema, SchemaError> {
    let known = SCHEMAS.with_borrow(|recent| {
        let same = recent.iter().find(|parsed| parsed.source == source && parsed.top_level_key == top_level_key);
        same.map(|parsed| parsed.schema.clone())
    });
    if let Some(schema) = known {
        return Ok(schema);
    }
    let schema = parse()?;
    if source.len() <= MAX_SCHEMA_BYTES {
        SCHEMAS.with_borrow_mut(|recent| {
            recent.truncate(MAX_SCHEMAS - 1);
            recent.push_front(Parsed {
                source: source.into(),
                top_level_key: top_level_key.into(),
                schema: schema.clone(),
            });
        });
    }
    Ok(schema)
}
