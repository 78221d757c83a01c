//! Tests of the rules in `docs/architecture.md` that the compiler cannot see.
//!
//! Cargo refuses a circle between crates, but not a new dependency that points upward, nor a circle between modules.

#![cfg(test)]

mod layers;
mod modules;
mod source;
