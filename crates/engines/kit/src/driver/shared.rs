//! State that the concurrent parts of a driver share.

/// A value behind a lock that cannot be held across an `await`.
#[derive(Default)]
pub struct Shared<T>(std::sync::Mutex<T>);

impl<T> Shared<T> {
    pub fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    pub fn with<R>(&self, access: impl FnOnce(&mut T) -> R) -> R {
        access(&mut self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner))
    }

    pub fn get(&self) -> T
    where
        T: Clone,
    {
        self.with(|value| value.clone())
    }

    /// Returns the value that was there.
    pub fn set(&self, new: T) -> T {
        self.with(|value| std::mem::replace(value, new))
    }
}
