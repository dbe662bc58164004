//! Tells a search for another machine from the look-ups of this one that torchrun always makes.

pub(super) const PORT: u16 = 53;
/// Enough for the header and the longest name.
pub(super) const QUERY_BYTES: usize = 12 + 256;

pub(super) fn asks_for_another_machine(query: &[u8], own_name: &str) -> bool {
    let mut labels = Vec::new();
    let mut rest = query.get(12..).unwrap_or_default();
    while let Some((&length @ 1.., after)) = rest.split_first()
        && let Some((label, after)) = after.split_at_checked(length.into())
    {
        labels.push(label);
        rest = after;
    }
    let own = own_name.split('.').next().unwrap_or(own_name);
    let is = |label: Option<&&[u8]>, name: &str| {
        label.is_some_and(|label| label.eq_ignore_ascii_case(name.as_bytes()))
    };
    !(is(labels.first(), own) || is(labels.first(), "localhost") || is(labels.last(), "arpa"))
}

#[cfg(test)]
mod tests {
    use super::asks_for_another_machine;

    #[test]
    fn looking_up_this_machine_is_not_a_wish_for_the_network() {
        let asks = |name: &[u8]| asks_for_another_machine(&[&[0; 12], name].concat(), "node1.lab");
        assert!(asks(b"\x03hub\x07example\0"));
        assert!(!asks(b"\x05NODE1\x03lab\0"));
        assert!(!asks(b"\x011\x010\x010\x03127\x07in-addr\x04arpa\0"));
    }
}
