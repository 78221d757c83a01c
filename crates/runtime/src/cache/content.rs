//! What the store holds of one object.
//!
//! The typed form is many times the size of the text, so only objects that are in use have it. The others are
//! compressed, with an earlier object of their kind as the dictionary.

use std::{
    cell::{Cell, OnceCell},
    collections::HashMap,
    sync::Arc,
};

use ashlar_kinds::{AnyObject, Kind};
use lz4_flex::block::{compress_prepend_size_with_dict, decompress_size_prepended_with_dict};

use crate::Cache;

/// Each compression reads the whole dictionary, so a large one is slow.
const MAX_DICTIONARY_BYTES: usize = 8 << 10;

pub type Dictionaries = HashMap<Kind, Arc<[u8]>>;

pub enum Content {
    Full(Full),
    /// An object without our label. Only its name is held until a controller reads it.
    NameOnly,
    /// The object does not fit its type. This is the parser's error.
    Malformed(Box<str>),
}

enum Text {
    Plain(Box<str>),
    Compressed { bytes: Box<[u8]>, dictionary: Arc<[u8]> },
}

pub struct Full {
    text: Text,
    typed: OnceCell<Option<Arc<dyn AnyObject>>>,
    /// When the object was last read, by the store's clock.
    pub last_use: Cell<u64>,
    /// The hash of the last desired state that the object was found to satisfy.
    pub satisfied: Cell<Option<u64>>,
}

impl Content {
    pub fn new(kind: Kind, cache: &Cache, text: &str, now: u64) -> Self {
        let text: Box<str> = cache.trim.map_or_else(|| text.into(), |trim| trim(text).into());
        match read(kind, cache, &text) {
            Ok(object) => Self::Full(Full {
                text: Text::Plain(text),
                typed: Some(object).into(),
                last_use: now.into(),
                satisfied: None.into(),
            }),
            Err(error) => Self::Malformed(error.to_string().into()),
        }
    }
}

impl Full {
    /// The typed form. `on_parse` is called if it had been dropped, and has to be parsed again.
    pub fn typed(&self, kind: Kind, cache: &Cache, on_parse: impl FnOnce()) -> Option<&dyn AnyObject> {
        let parse = || {
            on_parse();
            match &self.text {
                Text::Plain(text) => read(kind, cache, text).ok(),
                Text::Compressed { bytes, dictionary } => read(
                    kind,
                    cache,
                    str::from_utf8(&decompress_size_prepended_with_dict(bytes, dictionary).ok()?).ok()?,
                )
                .ok(),
            }
        };
        self.typed.get_or_init(parse).as_deref()
    }

    /// Drops the typed form and compresses the text.
    pub fn shrink(&mut self, kind: Kind, cache: &Cache, dictionaries: &mut Dictionaries) {
        self.typed.take();
        let Text::Plain(text) = &self.text else { return };
        // A dictionary outlives the object that it came from, so it must hold no password.
        let own = if cache.is_sensitive { &[] } else { &text.as_bytes()[..text.len().min(MAX_DICTIONARY_BYTES)] };
        let dictionary = dictionaries.entry(kind).or_insert_with(|| own.into()).clone();
        let bytes = compress_prepend_size_with_dict(text.as_bytes(), &dictionary).as_slice().into();
        self.text = Text::Compressed { bytes, dictionary };
    }
}

fn read(kind: Kind, cache: &Cache, text: &str) -> serde_json::Result<Arc<dyn AnyObject>> {
    let mut object = kind.read(text)?;
    // The object was just parsed, so this is its only reference.
    if let Some(object) = Arc::get_mut(&mut object) {
        (cache.migrate)(object);
    }
    Ok(object)
}
