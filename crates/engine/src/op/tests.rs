use zerocopy::IntoBytes;

use super::{Element, Op, Reduction};

/// Reduces at an odd address.
fn reduced(op: Op, element: Element, source: &[u8], target: &[u8]) -> Vec<u8> {
    let mut memory = [&[0], target].concat();
    Reduction::new(op, element).unwrap().apply(source, &mut memory[1..]);
    memory.split_off(1)
}

#[test]
fn integers_of_every_length_of_vector_agree_with_plain_arithmetic() {
    type Plain = fn(i32, i32) -> i32;
    let rules: [(Op, Plain); 10] = [
        (Op::Max, i32::max),
        (Op::Min, i32::min),
        (Op::Sum, i32::wrapping_add),
        (Op::Product, i32::wrapping_mul),
        (Op::LogicalAnd, |a, b| (a != 0 && b != 0).into()),
        (Op::LogicalOr, |a, b| (a != 0 || b != 0).into()),
        (Op::LogicalXor, |a, b| ((a != 0) != (b != 0)).into()),
        (Op::BitAnd, |a, b| a & b),
        (Op::BitOr, |a, b| a | b),
        (Op::BitXor, |a, b| a ^ b),
    ];
    for (op, rule) in rules {
        for count in 0..100i32 {
            let source: Vec<i32> = (0..count).map(|i| (i % 5 - 2) << 29).collect();
            let target: Vec<i32> = (0..count).map(|i| (i % 7 - 3) * 700_000_001).collect();
            let wanted: Vec<i32> = source.iter().zip(&target).map(|(&a, &b)| rule(a, b)).collect();
            let got = reduced(op, Element::I32, source.as_bytes(), target.as_bytes());
            assert_eq!(got, wanted.as_bytes(), "{op:?} of {count}");
        }
    }
}

#[test]
fn the_sign_decides_the_order() {
    assert_eq!(reduced(Op::Max, Element::I8, &[0x80], &[1]), [1]);
    assert_eq!(reduced(Op::Max, Element::U8, &[0x80], &[1]), [0x80]);
}

#[test]
fn complex_numbers_multiply() {
    let (a, b) = ([1f64, 2.], [3f64, 4.]);
    let product = reduced(Op::Product, Element::ComplexF64, a.as_bytes(), b.as_bytes());
    assert_eq!(product, [-5f64, 10.].as_bytes());
}

#[test]
fn equal_values_keep_the_lower_index() {
    let pair = |value: f64, index: i32| [value.as_bytes(), index.as_bytes()].concat();
    let source = [pair(1., 7), pair(2., 1), pair(3., 7)].concat();
    let target = [pair(2., 4), pair(2., 4), pair(2., 4)].concat();
    let wanted = [pair(2., 4), pair(2., 1), pair(3., 7)].concat();
    assert_eq!(reduced(Op::MaxLoc, Element::PairF64I32, &source, &target), wanted);
}

#[test]
fn extended_precision_keeps_its_last_bit_and_its_padding() {
    let (one, tiny) = (0x3fff_8000_0000_0000_0000u128, 0x3fc0_8000_0000_0000_0000u128);
    let padding = 0xabcd << 100;
    let sum = reduced(Op::Sum, Element::F80, tiny.as_bytes(), (one | padding).as_bytes());
    assert_eq!(sum, (one | 1 | padding).as_bytes());
}

#[test]
fn what_mpi_leaves_undefined_is_refused() {
    assert!(Reduction::new(Op::BitAnd, Element::F64).is_none());
    assert!(Reduction::new(Op::Max, Element::ComplexF32).is_none());
    assert!(Reduction::new(Op::MaxLoc, Element::I32).is_none());
}
