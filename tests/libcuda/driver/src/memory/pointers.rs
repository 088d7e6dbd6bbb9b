//! What `cuPointerGetAttribute` says of an address.

use super::stores::is_imported;
use super::{Mapping, Memory};
use crate::context::context_handle;
use crate::status::{Result, refuse};

impl Memory {
    /// The attribute's bytes: eight for an address, a size or a mask, and four for the rest.
    pub fn pointer_attribute(&self, attribute: u32, address: u64) -> Result<Vec<u8>> {
        let Some((start, &Mapping { len, physical, handle, device, .. })) = self.mapping_at(address) else {
            refuse!(INVALID_VALUE);
        };
        let prop = handle.map(|handle| self.handles[handle].prop);
        let is_legacy = self.allocations.get(&start).is_some_and(|allocation| !allocation.pooled);
        // For mapped memory, the range is the whole reservation.
        let reservation = self.reservations.range(..=address).next_back().filter(|_| handle.is_some());
        let (range_start, range_len) = reservation.map_or((start, len), |(&start, &len)| (start, len));
        let wide = |value: u64| value.to_ne_bytes().to_vec();
        let narrow = |value: u32| value.to_ne_bytes().to_vec();
        Ok(match attribute {
            1 => wide(if handle.is_some() { 0 } else { context_handle(device) }), // context
            2 => narrow(2),                                                       // memory type: device
            3 => wide(address),                                                   // device pointer
            7 => wide(physical + 1),                                              // buffer id
            8 => narrow(0),                                                       // managed
            9 => narrow(device as u32),                                           // device ordinal
            10 => narrow(is_legacy.into()),                                       // fit for legacy IPC
            11 => wide(range_start),
            12 => wide(range_len),
            13 => narrow(1), // mapped
            14 => wide(prop.filter(|_| !is_imported(physical)).map_or(0, |prop| prop.handle_types.into())),
            15 => narrow(prop.is_none_or(|prop| prop.rdma_capable != 0).into()),
            _ => refuse!(NOT_SUPPORTED),
        })
    }
}
