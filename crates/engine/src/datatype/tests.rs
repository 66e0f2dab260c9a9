//! Layouts against a naive type map, which lists the offset of every packed byte.

use ferrule_base::seeded;
use proptest::collection::vec;
use proptest::prelude::*;

use super::{BadLayout, Builder, Layout, Walker};

#[derive(Clone, Debug)]
enum Part {
    /// The arguments of [`Builder::blocks`].
    Blocks(isize, usize, usize, isize),
    Loop(usize, isize, Vec<Part>),
}

/// Round numbers make blocks touch and loops merge.
fn distance() -> impl Strategy<Value = isize> {
    prop_oneof![3 => (-2isize..8).prop_map(|words| words * 8), 1 => -300isize..300]
}

fn parts() -> impl Strategy<Value = Vec<Part>> {
    let len = prop_oneof![3 => Just(8), 2 => 0usize..18, 1 => 0usize..140];
    let count = prop_oneof![Just(1), 0usize..6];
    let blocks = (distance(), len, count, distance());
    let blocks = blocks.prop_map(|(at, len, count, stride)| Part::Blocks(at, len, count, stride));
    let part = blocks.prop_recursive(3, 8, 3, |inner| {
        (0usize..6, distance(), vec(inner, 0..3))
            .prop_map(|(count, stride, body)| Part::Loop(count, stride, body))
    });
    vec(part, 0..4)
}

fn describe(parts: &[Part], builder: &mut Builder) {
    for part in parts {
        match *part {
            Part::Blocks(at, len, count, stride) => builder.blocks(at, len, count, stride),
            Part::Loop(count, stride, ref body) => {
                describe(body, builder.begin(count, stride));
                builder.end()
            }
        };
    }
}

fn list(parts: &[Part], base: isize, map: &mut Vec<isize>) {
    for part in parts {
        let (&Part::Blocks(_, _, count, stride) | &Part::Loop(count, stride, _)) = part;
        for base in (0..count as isize).map(|turn| base + turn * stride) {
            match *part {
                Part::Blocks(at, len, ..) => map.extend(base + at..base + at + len as isize),
                Part::Loop(_, _, ref body) => list(body, base, map),
            }
        }
    }
}

/// A layout, a count of items, and their type map.
fn data() -> impl Strategy<Value = (Layout, usize, Vec<isize>)> {
    let count = prop_oneof![3 => 0usize..5, 1 => 0usize..80];
    (parts(), distance(), any::<bool>(), count).prop_map(|(parts, extent, apart, count)| {
        let (mut builder, mut map) = (Builder::default(), Vec::new());
        list(&parts, 0, &mut map);
        let extent = if apart { span(&map).len() as isize + extent.abs() % 16 } else { extent };
        let count = count.min(1 + 10_000 / map.len().max(1));
        describe(&parts, &mut builder);
        map.clear();
        list(&[Part::Loop(count, extent, parts)], 0, &mut map);
        (builder.finish(extent).unwrap(), count, map)
    })
}

fn span(map: &[isize]) -> std::ops::Range<isize> {
    map.iter().min().zip(map.iter().max()).map_or(0..0, |(&low, &high)| low..high + 1)
}

fn steps() -> impl Strategy<Value = Vec<usize>> {
    vec(prop_oneof![1usize..40, 1usize..3000, Just(1 << 20)], 1..5)
}

fn offsets(layout: &Layout, count: usize, bytes: std::ops::Range<usize>) -> Vec<isize> {
    let mut map = Vec::new();
    layout.runs(count, bytes, |at, len| map.extend(at..at + len as isize));
    map
}

fn noise(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at * 131 + at / 251) as u8).collect()
}

/// Runs `work` on a walker whose lowest byte is the first of `memory`.
fn walk(memory: &mut [u8], layout: &Layout, count: usize, work: impl FnOnce(Walker)) {
    let bounds = layout.bounds(count).unwrap();
    assert!(bounds.len() <= memory.len());
    let buffer = memory.as_mut_ptr().wrapping_offset(-bounds.start);
    // SAFETY: the items lie within `memory`, which is borrowed until the walker is gone.
    work(unsafe { Walker::new(buffer, count, layout.clone()) });
}

proptest! {
    #![proptest_config(seeded!())]

    #[test]
    fn size_bounds_and_runs_follow_the_map(
        (layout, count, map) in data(), ends in any::<[usize; 2]>(),
    ) {
        prop_assert_eq!(layout.size_of(count), Some(map.len()));
        prop_assert_eq!(layout.bounds(count), Some(span(&map)));
        prop_assert_eq!(&offsets(&layout, count, 0..map.len()), &map);
        let [a, b] = ends.map(|end| end % (map.len() + 1));
        prop_assert_eq!(offsets(&layout, count, a.min(b)..a.max(b)), &map[a.min(b)..a.max(b)]);
        if let Some(start) = layout.contiguous(count) {
            prop_assert!(map.iter().copied().eq(start..start + map.len() as isize));
        }
    }

    #[test]
    fn packing_in_any_steps_follows_the_map((layout, count, map) in data(), steps in steps()) {
        let bounds = span(&map);
        let mut memory = noise(bounds.len());
        let mut expected: Vec<_> = map.iter().map(|at| memory[at.abs_diff(bounds.start)]).collect();
        expected.extend([0; 200]);
        let mut packed = vec![0; expected.len()];
        walk(&mut memory, &layout, count, |mut walker| {
            for &step in steps.iter().cycle().take(map.len() + 1) {
                let (at, end) = (walker.position(), packed.len().min(walker.position() + step));
                assert_eq!(walker.pack(&mut packed[at..end]), step.min(map.len() - at));
            }
        });
        prop_assert_eq!(packed, expected);
    }

    #[test]
    fn unpacking_backwards_writes_the_map_and_nothing_else(
        (layout, count, map) in data(), steps in steps(),
    ) {
        // Blocks may overlap here, so a byte's value depends only on its place.
        let bounds = span(&map);
        let values: Vec<_> = noise(bounds.len()).iter().map(|value| value | 1).collect();
        let places = map.iter().map(|at| at.abs_diff(bounds.start));
        let packed: Vec<_> = places.clone().map(|at| values[at]).collect();
        let mut memory = vec![0; bounds.len() + 200];
        let mut expected = memory.clone();
        places.for_each(|at| expected[at] = values[at]);
        walk(&mut memory, &layout, count, |mut walker| {
            let mut end = packed.len();
            for &step in steps.iter().cycle().take(packed.len()) {
                let start = end.saturating_sub(step);
                walker.seek(start);
                assert_eq!(walker.unpack(&packed[start..end]), end - start);
                end = start;
            }
            walker.seek(usize::MAX);
            assert_eq!(walker.unpack(&[1; 8]), 0);
        });
        prop_assert_eq!(memory, expected);
    }

    #[test]
    fn a_walker_yields_the_runs_of_the_map((layout, count, map) in data(), steps in steps()) {
        let mut memory = noise(span(&map).len());
        let origin = memory.as_ptr().addr() as isize - span(&map).start;
        let mut seen = Vec::new();
        let mut note = |at: *mut u8, len| {
            seen.extend((0..len).map(|byte| (at.addr() + byte) as isize - origin));
        };
        walk(&mut memory, &layout, count, |mut walker| {
            for &step in steps.iter().cycle() {
                let Some((at, len)) = walker.next_run(step) else { break };
                assert!((1..=step).contains(&len));
                note(at, len);
                walker.runs(step % 50, &mut note);
            }
        });
        prop_assert_eq!(seen, map);
    }

    #[test]
    fn the_wire_form_keeps_the_map((layout, count, map) in data()) {
        let parsed = Layout::parse(&wire(&layout)).unwrap();
        prop_assert_eq!(offsets(&parsed, count, 0..map.len()), map);
    }

    #[test]
    fn a_damaged_wire_form_is_refused_or_keeps_to_its_bounds(
        (layout, count, _) in data(),
        damage in vec((any::<usize>(), 0..64u32, -2..3i64), 1..4),
    ) {
        let mut bytes = wire(&layout);
        for (word, shift, change) in damage {
            let at = word % (bytes.len() / 8) * 8;
            bytes[at..at + 8].copy_from_slice(&(1i64 << shift).wrapping_add(change).to_le_bytes());
        }
        if let Ok(parsed) = Layout::parse(&bytes) && let Some(bounds) = parsed.bounds(count) {
            let size = parsed.size_of(count).unwrap();
            for bytes in [0..size.min(500), size.saturating_sub(500)..size] {
                let seen = offsets(&parsed, count, bytes.clone());
                prop_assert_eq!(seen.len(), bytes.len());
                prop_assert!(seen.iter().all(|at| bounds.contains(at)));
            }
        }
    }
}

fn wire(layout: &Layout) -> Vec<u8> {
    let mut bytes = Vec::new();
    layout.write(&mut bytes);
    bytes
}

#[test]
fn a_layout_grows_with_its_description_and_not_with_its_counts() {
    let mut builder = Builder::default();
    builder.begin(1 << 20, 1 << 30).blocks(8, 8, 1 << 20, 24).end();
    let face = builder.finish(1 << 50).unwrap();
    assert_eq!((face.size(), face.shape().loops.len()), (1 << 43, 2));
    assert_eq!(offsets(&face, 2, (1 << 44) - 1..1 << 44), [(1 << 51) - (1 << 30) + (24 << 20) - 9]);
}

#[test]
fn blocks_that_touch_or_keep_their_spacing_become_one_loop() {
    let mut builder = Builder::default();
    for row in 0..100 {
        builder.blocks(row * 64, 4, 2, 4).blocks(row * 64 + 8, 8, 1, 0);
    }
    assert_eq!(builder.finish(6400).unwrap().shape().loops.len(), 1);
    assert_eq!(Layout::bytes(12).contiguous(1000), Some(0));
}

#[test]
fn a_fragment_can_end_between_elements() {
    let layout = Builder::default().blocks(0, 4, 1, 0).blocks(8, 80, 1, 0).finish(96).unwrap();
    walk(&mut [0; 960], &layout, 10, |walker| {
        let lengths = [3, 50, 86, 88, 99, 840, 999].map(|most| walker.whole_elements(most));
        assert_eq!(lengths, [3, 36, 84, 88, 88, 840, 840]);
    });
}

#[test]
fn bad_descriptions_are_refused() {
    let fault = |builder: &mut Builder| builder.finish(8).unwrap_err();
    assert_eq!(fault(Builder::default().end()), BadLayout::Malformed);
    assert_eq!(fault(Builder::default().begin(2, 8)), BadLayout::Malformed);
    assert_eq!(fault(Builder::default().blocks(0, 8, 3, isize::MAX)), BadLayout::TooLarge);
    assert_eq!(Layout::parse(&[0; 9]).unwrap_err(), BadLayout::Malformed);
    let mut deep = Builder::default();
    (0..100_000).for_each(|_| _ = deep.begin(2, 0).blocks(0, 1, 1, 0));
    (0..100_000).for_each(|_| _ = deep.end());
    assert_eq!(fault(&mut deep), BadLayout::TooLarge);
}
