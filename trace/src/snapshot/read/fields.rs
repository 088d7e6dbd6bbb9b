//! Looks keys up in a pickled record.

use crate::ReadError;
use crate::pickle::{Pickle, Value};

/// PyTorch's records have about a dozen. Many events can share one record, so each must be cheap.
const MAX_KEYS: usize = 128;

/// The values of these keys in a dictionary.
pub(super) fn fields<const N: usize>(
    pickle: &Pickle,
    record: Value,
    keys: [&str; N],
) -> Result<[Option<Value>; N], ReadError> {
    let pairs = pickle.dict(record).ok_or_else(|| ReadError::malformed("it is not a dictionary"))?;
    if pairs.len() > MAX_KEYS {
        return Err(ReadError::too_large(format!("it is past the limit of {MAX_KEYS} keys")));
    }
    let mut values = [None; N];
    for &[key, value] in pairs {
        let key = pickle.text(key);
        if let Some(wanted) = keys.iter().position(|wanted| Some(wanted.as_bytes()) == key) {
            values[wanted] = Some(value);
        }
    }
    Ok(values)
}
