//! What the store holds of one object. The typed form is many times the size of the text, so only objects that are in
//! use have it.

use std::{
    cell::{Cell, OnceCell},
    sync::Arc,
};

use serde_json::{Value, json};

use crate::{AnyObject, Kind};

pub enum Content {
    Whole(Whole),
    /// Someone else's object, of which only the name is held until a planner wants more.
    Outline,
    Malformed(Box<str>),
}

pub struct Whole {
    text: Box<str>,
    typed: OnceCell<Option<Arc<dyn AnyObject>>>,
    /// By the store's clock.
    pub last_use: Cell<u64>,
    /// The hash of a wish that the object was found to meet.
    pub meets: Cell<Option<u64>>,
}

impl Content {
    pub fn new(kind: Kind, text: &str, now: u64) -> Self {
        let text: Box<str> = if kind == Kind::Node { trim_node(text).into() } else { text.into() };
        match kind.read(&text) {
            Ok(object) => Self::Whole(Whole { text, typed: Some(object).into(), last_use: now.into(), meets: None.into() }),
            Err(error) => Self::Malformed(error.to_string().into()),
        }
    }
}

impl Whole {
    /// `on_parse` is called if the typed form has to be made again.
    pub fn typed(&self, kind: Kind, on_parse: impl FnOnce()) -> Option<&dyn AnyObject> {
        let parse = || {
            on_parse();
            kind.read(&self.text).ok()
        };
        self.typed.get_or_init(parse).as_deref()
    }

    pub fn shrink(&mut self) {
        self.typed.take();
    }
}

fn trim_node(text: &str) -> String {
    let node: Value = text.parse().unwrap_or_default();
    let conditions = node["status"]["conditions"].as_array().into_iter().flatten();
    let ready: Vec<&Value> = conditions.filter(|condition| condition["type"] == "Ready").collect();
    let spec = json!({"unschedulable": node["spec"]["unschedulable"], "taints": node["spec"]["taints"]});
    json!({"metadata": {"name": node["metadata"]["name"]}, "spec": spec, "status": {"conditions": ready}}).to_string()
}
