//! What the store holds of one object. The typed form is many times the size of the text, so only objects that are in
//! use have it. The others are compressed, against an earlier object of their kind.

use std::{
    cell::{Cell, OnceCell},
    collections::HashMap,
    sync::Arc,
};

use ashlar_kinds::{AnyObject, Kind};
use lz4_flex::block::{compress_prepend_size_with_dict, decompress_size_prepended_with_dict};

use crate::Cache;

/// Each compression reads its whole sample.
const MAX_SAMPLE_BYTES: usize = 8 << 10;

pub type Samples = HashMap<Kind, Arc<[u8]>>;

pub enum Content {
    Whole(Whole),
    /// Someone else's object, of which only the name is held until a planner wants more.
    Outline,
    Malformed(Box<str>),
}

enum Text {
    Plain(Box<str>),
    Compressed { bytes: Box<[u8]>, sample: Arc<[u8]> },
}

pub struct Whole {
    text: Text,
    typed: OnceCell<Option<Arc<dyn AnyObject>>>,
    /// By the store's clock.
    pub last_use: Cell<u64>,
    /// The hash of a wish that the object was found to meet.
    pub meets: Cell<Option<u64>>,
}

impl Content {
    pub fn new(kind: Kind, cache: &Cache, text: &str, now: u64) -> Self {
        let text: Box<str> = cache.trim.map_or_else(|| text.into(), |trim| trim(text).into());
        match read(kind, cache, &text) {
            Ok(object) => Self::Whole(Whole {
                text: Text::Plain(text),
                typed: Some(object).into(),
                last_use: now.into(),
                meets: None.into(),
            }),
            Err(error) => Self::Malformed(error.to_string().into()),
        }
    }
}

impl Whole {
    /// `on_parse` is called if the typed form has to be made again.
    pub fn typed(&self, kind: Kind, cache: &Cache, on_parse: impl FnOnce()) -> Option<&dyn AnyObject> {
        let parse = || {
            on_parse();
            match &self.text {
                Text::Plain(text) => read(kind, cache, text).ok(),
                Text::Compressed { bytes, sample } => {
                    read(kind, cache, str::from_utf8(&decompress_size_prepended_with_dict(bytes, sample).ok()?).ok()?)
                        .ok()
                }
            }
        };
        self.typed.get_or_init(parse).as_deref()
    }

    pub fn shrink(&mut self, kind: Kind, cache: &Cache, samples: &mut Samples) {
        self.typed.take();
        let Text::Plain(text) = &self.text else { return };
        // A sample outlives its object, which a password should not.
        let own = if cache.is_sensitive { &[] } else { &text.as_bytes()[..text.len().min(MAX_SAMPLE_BYTES)] };
        let sample = samples.entry(kind).or_insert_with(|| own.into()).clone();
        let bytes = compress_prepend_size_with_dict(text.as_bytes(), &sample).as_slice().into();
        self.text = Text::Compressed { bytes, sample };
    }
}

fn read(kind: Kind, cache: &Cache, text: &str) -> serde_json::Result<Arc<dyn AnyObject>> {
    let mut object = kind.read(text)?;
    // Nothing else has the new object yet.
    if let Some(object) = Arc::get_mut(&mut object) {
        (cache.migrate)(object);
    }
    Ok(object)
}
