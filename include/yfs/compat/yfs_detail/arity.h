// C++98 has no variadic templates. A family of overloads is written once, as a macro that takes
// REPEAT, and YFS_FOR_EACH_ARITY stamps it out for zero to seven arguments.
#ifndef YFS_COMPAT_ARITY_H
#define YFS_COMPAT_ARITY_H

// REPEAT(item, between) gives: item(1) between() item(2) ...
#define YFS_REPEAT_0(item, between)
#define YFS_REPEAT_1(item, between) item(1)
#define YFS_REPEAT_2(item, between) YFS_REPEAT_1(item, between) between() item(2)
#define YFS_REPEAT_3(item, between) YFS_REPEAT_2(item, between) between() item(3)
#define YFS_REPEAT_4(item, between) YFS_REPEAT_3(item, between) between() item(4)
#define YFS_REPEAT_5(item, between) YFS_REPEAT_4(item, between) between() item(5)
#define YFS_REPEAT_6(item, between) YFS_REPEAT_5(item, between) between() item(6)
#define YFS_REPEAT_7(item, between) YFS_REPEAT_6(item, between) between() item(7)

#define YFS_FOR_EACH_ARITY(family)                                                      \
    family(YFS_REPEAT_0) family(YFS_REPEAT_1) family(YFS_REPEAT_2) family(YFS_REPEAT_3) \
    family(YFS_REPEAT_4) family(YFS_REPEAT_5) family(YFS_REPEAT_6) family(YFS_REPEAT_7)

#define YFS_COMMA() ,
#define YFS_SPACE()

// Items for argument n, whose type is An and whose name is an.
#define YFS_TYPE(n) A##n
#define YFS_TYPE_AND(n) A##n,
#define YFS_AND_CLASS(n) , class A##n
#define YFS_AND_PARAMETER(n) , A##n a##n
#define YFS_AND_ARGUMENT(n) , a##n

#endif
