//! Values built on first use, once even when threads race. A failure is not remembered.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};

use rustc_hash::FxBuildHasher;

use crate::error::Result;

pub(crate) struct Lazy<T> {
    value: OnceLock<T>,
    building: Mutex<()>,
}

impl<T> Default for Lazy<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Lazy<T> {
    pub const fn new() -> Self {
        Self { value: OnceLock::new(), building: Mutex::new(()) }
    }

    pub fn built(&self) -> Option<&T> {
        self.value.get()
    }

    pub fn get(&self, build: impl FnOnce() -> Result<T>) -> Result<&T> {
        if let Some(value) = self.built() {
            return Ok(value);
        }
        let _building = self.building.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(value) = self.built() {
            return Ok(value);
        }
        let value = build()?;
        Ok(self.value.get_or_init(|| value))
    }
}

/// One [`Lazy`] for each key. Building one value holds up no other.
pub(crate) struct LazyMap<K, V> {
    slots: RwLock<HashMap<K, Arc<Lazy<V>>, FxBuildHasher>>,
}

impl<K: Eq + Hash, V: Clone> LazyMap<K, V> {
    pub const fn new() -> Self {
        Self { slots: RwLock::new(HashMap::with_hasher(FxBuildHasher)) }
    }

    pub fn get(&self, key: K, build: impl FnOnce() -> Result<V>) -> Result<V> {
        let slots = self.slots.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(value) = slots.get(&key).and_then(|slot| slot.built()) {
            return Ok(value.clone());
        }
        drop(slots);
        let slot = Arc::clone(
            self.slots.write().unwrap_or_else(PoisonError::into_inner).entry(key).or_default(),
        );
        slot.get(build).cloned()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;
    use crate::error::error;

    #[test]
    fn racing_threads_build_once_and_a_failure_is_tried_again() {
        let (map, builds) = (LazyMap::new(), AtomicUsize::new(0));
        assert!(map.get("key", || Err(error!(Compile, "not yet"))).is_err());
        let build = || {
            std::thread::sleep(std::time::Duration::from_millis(20));
            Ok(builds.fetch_add(1, Ordering::Relaxed))
        };
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| assert_eq!(map.get("key", build).unwrap(), 0));
            }
        });
        assert_eq!(builds.into_inner(), 1);
    }
}
