//! The progress that long operations report to their caller.

/// A message for the user during a long operation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Progress {
    /// A step has begun, and the one before it has ended.
    Step(String),
    /// A message that should stay on the screen.
    Notice(String),
}

/// A callback that receives [`Progress`].
pub type OnProgress<'a> = &'a (dyn Fn(Progress) + Sync);
