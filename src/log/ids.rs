use data_encoding::HEXLOWER;

use crate::clock;

pub(super) fn random_id() -> String {
    let mut bytes = [0; 12];
    getrandom::fill(&mut bytes).expect("the system gives random bytes");
    HEXLOWER.encode(&bytes)
}

/// It begins with the time, so that an index of such ids is written only at its end.
pub(super) fn rising_id() -> String {
    format!("{:08x}{}", clock::now() as u32, &random_id()[..20])
}
